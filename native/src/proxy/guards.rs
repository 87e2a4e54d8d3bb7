//! Finding each `allow` and each rate that a request could come under, whichever route it takes.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use indexmap::IndexMap;

use super::hosts;
use crate::ipc::snapshot::{Guard, RateGuard, Route, Setup};
use crate::routing::readings::{self, Reading};

type Table<T> = IndexMap<Vec<String>, Vec<Rc<T>>>;

/// Guards by host, and then by the segments of their paths.
struct Index<T> {
    tables: IndexMap<Vec<u8>, Table<T>>,
    depth: usize,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self { tables: IndexMap::new(), depth: 0 }
    }
}

impl<T> Index<T> {
    fn add(&mut self, host: &str, segments: &[String], guard: &Rc<T>) {
        let table = self.tables.entry(host.into()).or_default();
        table.entry(segments.into()).or_default().push(guard.clone());
        self.depth = self.depth.max(segments.len());
    }

    /// The guards that cover a host and path. A `host` of None matches every host, and `segments`
    /// of None match every path.
    fn over(&self, host: Option<&[u8]>, segments: Option<&[String]>, in_order: bool) -> Vec<&T> {
        let tables: Vec<&Table<T>> = match host {
            Some(host) => hosts::patterns(host).filter_map(|each| self.tables.get(each)).collect(),
            None => self.tables.values().collect(),
        };
        let found: Vec<&Vec<Rc<T>>> = match segments {
            Some(segments) if in_order => {
                let prefixes = (0..=self.depth.min(segments.len())).map(|count| &segments[..count]);
                tables
                    .iter()
                    .flat_map(|table| prefixes.clone().filter_map(|x| table.get(x)))
                    .collect()
            }
            _ => {
                let present: Option<HashSet<&String>> = segments.map(|all| all.iter().collect());
                let has =
                    |segment| present.as_ref().is_none_or(|present| present.contains(segment));
                let entries = tables.into_iter().flatten();
                entries.filter(|(prefix, _)| prefix.iter().all(has)).map(|(_, its)| its).collect()
            }
        };
        found.into_iter().flatten().map(Rc::as_ref).collect()
    }
}

pub struct Applying<'a> {
    pub allows: Vec<&'a Guard>,
    /// The rate guards of the routes that the request misses only by its spelling.
    pub rates: Vec<&'a RateGuard>,
}

#[derive(Default)]
pub struct Guards {
    /// The guards for the path as the client sent it.
    of_clients: Index<Guard>,
    /// By pool, the guards for the stripped path that the pool's backends get.
    of_pools: HashMap<String, Index<Guard>>,
    rates: HashMap<String, Index<RateGuard>>,
}

impl Guards {
    pub fn new(setup: &Setup) -> Option<Self> {
        let mut guards = Self::default();
        for guard in &setup.guards {
            let index = match &guard.pool {
                Some(pool) => guards.of_pools.entry(pool.clone()).or_default(),
                None => &mut guards.of_clients,
            };
            index.add(&guard.host, &guard.segments, guard);
        }
        for rate in &setup.rate_guards {
            guards.rates.entry(rate.pool.clone()).or_default().add(
                &rate.host,
                &rate.segments,
                rate,
            );
        }
        (setup.guards.len() + setup.rate_guards.len() > 0).then_some(guards)
    }

    pub fn applying(&self, route: &Route, authority: &[u8], path: &[u8]) -> Applying<'_> {
        let (name, exemptions) = (hosts::name(authority), &route.exemptions);
        let prefix = readings::read(route.prefix.as_bytes()).segments.unwrap_or_default();
        let Reading { segments, in_order } =
            readings::read(path.get(route.prefix.len()..).unwrap_or(path));
        let asked = segments.map(|sent| [&prefix[..], &sent].concat());
        let (host, asked) = (name.as_deref(), asked.as_deref());
        let sent = asked.map(|asked| &asked[prefix.len()..]);

        let mut allows = self.of_clients.over(host, asked, in_order);
        let passes =
            |x| exemptions.always.contains(x) || (in_order && exemptions.in_order.contains(x));
        allows.retain(|guard| !passes(&guard.name));
        if let Some(of_pool) = self.of_pools.get(&route.pool) {
            let is_deeper = |guard: &&Guard| guard.segments.len() as i64 > exemptions.depth;
            let found = of_pool.over(host, sent, in_order).into_iter();
            allows.extend(found.filter(|guard| !in_order || is_deeper(guard)));
            // The stripped path may begin with the prefix again, which the backend may strip too.
            if let Some(rest) = sent.and_then(|sent| sent.strip_prefix(&prefix[..]))
                && !prefix.is_empty()
            {
                allows.extend(of_pool.over(host, Some(rest), in_order));
            }
        }

        // Skip the routes that match the path as it is spelled, because routing has already chosen
        // among those.
        let matches = |rate: &RateGuard| {
            in_order
                && host.is_some()
                && matches!(path.strip_prefix(rate.path.as_bytes()), Some([] | [b'/', ..]))
        };
        let of_pool = self.rates.get(&route.pool);
        let mut rates = of_pool.map(|index| index.over(host, asked, in_order)).unwrap_or_default();
        rates.retain(|rate| !matches(rate));
        Applying { allows, rates }
    }
}
