//! Choosing the least loaded backend for a request that is tied to none.

use std::rc::Rc;

use crate::ipc::counters::{HELD, IN_FLIGHT, PLACED, Rows, TUNNELS};
use crate::ipc::snapshot::{Backend, Placement};

/// In a larger pool, only a sample of this many is compared, drawn by weight.
const MOST_COMPARED: usize = 32;

/// The counts that make up a backend's load, over all of the balancer's workers.
pub fn load_for(placement: Placement) -> Option<[usize; 2]> {
    match placement {
        Placement::LeastRequests => Some([IN_FLIGHT, TUNNELS]),
        Placement::LeastSessions => Some([HELD, PLACED]),
        Placement::Random | Placement::Ip => None,
    }
}

pub fn least_loaded(
    rows: &Rows,
    load: [usize; 2],
    all: &[Rc<Backend>],
    eligible: &[usize],
) -> Option<usize> {
    let compared = match eligible.len() {
        ..=MOST_COMPARED => eligible.to_vec(),
        _ => draw(all, eligible).take(MOST_COMPARED).collect(),
    };
    rows.follow_seats();
    let load_of = |at: &usize| rows.total(all[*at].series, load) as f64 / all[*at].weight;
    let loads: Vec<f64> = compared.iter().map(load_of).collect();
    let least = loads.iter().copied().reduce(f64::min)?;
    let tied: Vec<_> =
        compared.into_iter().zip(loads).filter(|x| x.1 == least).map(|x| x.0).collect();
    draw(all, &tied).next()
}

/// An endless series of random backends from `among`, in proportion to weight.
fn draw(all: &[Rc<Backend>], among: &[usize]) -> impl Iterator<Item = usize> {
    let mut total = 0.0;
    let running_sum = |at: &usize| {
        total += all[*at].weight;
        total
    };
    let sums: Vec<f64> = among.iter().map(running_sum).collect();
    std::iter::from_fn(move || {
        let point = fastrand::f64() * total;
        among.get(sums.partition_point(|sum| *sum < point)).copied()
    })
}
