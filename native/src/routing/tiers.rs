//! The order in which a request tries backends. A backend is identified by its index in its pool's
//! list.

use std::collections::HashMap;
use std::rc::Rc;

use super::ring::Ring;
use crate::ipc::snapshot::{Gate, Pool};

/// Every backend of a tier comes before any of the next, each tier in preference order.
pub struct Tiers {
    ring: Option<Rc<Ring>>,
    /// The backend's index, for each owner number in the ring.
    owners: Vec<Option<usize>>,
    /// The tier of each backend, and the gate by which it may join the first.
    ranks: Vec<(Option<usize>, Option<Gate>)>,
    /// The first tier, among which new sessions are placed by load.
    pub eligible: Vec<usize>,
    /// The first tier, and the other backends that may give a slot to a request which can go
    /// anywhere.
    pub for_any: Vec<usize>,
}

impl Tiers {
    pub fn new(ring: Option<Rc<Ring>>, pool: &Pool) -> Self {
        let places: HashMap<&String, usize> =
            pool.backends.iter().enumerate().map(|(at, backend)| (&backend.name, at)).collect();
        let find = |names: &[String]| -> Vec<usize> {
            names.iter().filter_map(|name| places.get(name).copied()).collect()
        };
        let tiers: Vec<_> = pool.tiers.iter().map(|t| find(t)).filter(|t| !t.is_empty()).collect();
        let gates = pool.backends.iter().map(|backend| pool.gates.get(&backend.name).copied());
        let mut ranks: Vec<_> = gates.map(|gate| (None, gate)).collect();
        for (rank, tier) in tiers.iter().enumerate().rev() {
            tier.iter().for_each(|backend| ranks[*backend].0 = Some(rank));
        }
        let mut owners = Vec::new();
        for (name, number) in ring.iter().flat_map(|ring| &ring.numbers) {
            owners.resize(owners.len().max(usize::from(*number) + 1), None);
            owners[usize::from(*number)] = places.get(name).copied();
        }
        let eligible = tiers.into_iter().next().unwrap_or_default();
        let for_any = [&eligible[..], &find(&pool.overflow)].concat();
        Self { ring, owners, ranks, eligible, for_any }
    }

    fn walk(&self, position: u32) -> impl Iterator<Item = usize> {
        let owners = self.ring.iter().flat_map(move |ring| ring.walk(position));
        owners.filter_map(|owner| self.owners.get(usize::from(owner)).copied().flatten())
    }

    fn rank(&self, backend: usize, position: u32) -> Option<usize> {
        let is_open = |gate: Gate| (position % 100 + gate.offset % 100) % 100 < gate.percent;
        let (tier, gate) = self.ranks[backend];
        if gate.is_some_and(is_open) { Some(0) } else { tier }
    }

    pub fn has_gate(&self, backend: usize) -> bool {
        self.ranks[backend].1.is_some()
    }

    pub fn is_in_first_tier(&self, backend: usize, position: u32) -> bool {
        self.rank(backend, position) == Some(0)
    }

    /// The backend that owns the position, whatever its health.
    pub fn owner(&self, position: u32) -> Option<usize> {
        self.walk(position).next()
    }

    pub fn first(&self, position: u32) -> Option<usize> {
        self.eligible.first()?;
        self.walk(position).find(|backend| self.is_in_first_tier(*backend, position))
    }

    /// The first backend in the position's order that is `wanted`.
    pub fn first_of(&self, position: u32, wanted: impl Fn(usize) -> bool) -> Option<usize> {
        let candidates = (0..self.ranks.len()).filter(|backend| wanted(*backend));
        let best = candidates.filter_map(|backend| self.rank(backend, position)).min()?;
        self.walk(position).find(|each| self.rank(*each, position) == Some(best) && wanted(*each))
    }

    /// Sorts backends into the position's order.
    pub fn sort(&self, position: u32, backends: &mut [usize]) {
        let (mut met, mut left) = (vec![usize::MAX; self.ranks.len()], self.ranks.len());
        for (step, backend) in self.walk(position).enumerate() {
            if met[backend] == usize::MAX {
                (met[backend], left) = (step, left - 1);
            }
            if left == 0 {
                break;
            }
        }
        backends.sort_by_key(|backend| (self.rank(*backend, position), met[*backend]));
    }
}
