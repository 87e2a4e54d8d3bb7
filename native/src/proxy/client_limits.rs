//! Enforcing limits.client_connections and limits.client_rate on each client, over all workers.

use std::cell::RefCell;
use std::collections::HashSet;
use std::net::IpAddr;

use super::refusal::{Overload, Refusal};
use crate::alarms::monotonic;
use crate::ipc::client_tables::{self, Connections};
use crate::ipc::counters::Rows;
use crate::ipc::snapshot::{Policy, Setup};
use crate::logs::{self, Level, Line};
use crate::routing::clients::{format_ip, masked};

// In each period, a worker logs at most this many refused clients, and each only once for each
// limit.
const MOST_NAMED: usize = 10;
const PERIOD: f64 = 10.0;

pub fn client_of(address: IpAddr, setup: &Setup) -> IpAddr {
    masked(address, 32, setup.client_prefix)
}

pub fn most_connections(address: IpAddr, setup: &Setup) -> Option<u64> {
    setup.client_connections.filter(|_| !setup.trusted.contains(address))
}

/// One connection's count against its client's limits.client_connections.
pub struct Claim(&'static Connections, IpAddr);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.remove(self.1);
    }
}

#[derive(Default)]
struct Named {
    clients: HashSet<(&'static str, IpAddr)>,
    period_ends: f64,
    left_out: u64,
}

pub struct ClientLimits {
    rows: &'static Rows,
    connections: Connections,
    named: RefCell<Named>,
}

impl ClientLimits {
    pub fn new(rows: &'static Rows) -> Self {
        Self { rows, connections: Connections::new(rows), named: RefCell::default() }
    }

    pub fn reconfigure(&self) {
        self.named.take();
    }

    /// Counts a new connection against its client's limit. Returns None if the client has no limit.
    pub fn claim(&'static self, address: IpAddr, setup: &Setup) -> Result<Option<Claim>, Refusal> {
        let Some(most) = most_connections(address, setup) else {
            return Ok(None);
        };
        let client = client_of(address, setup);
        if self.connections.add(client, most) {
            return Ok(Some(Claim(&self.connections, client)));
        }
        self.name(client, "client_connections", setup, |line| line.number("limit", most));
        Err(Overload::ClientConnections.into())
    }

    pub fn check_rate(
        &self,
        address: IpAddr,
        policy: &Policy,
        setup: &Setup,
        now: f64,
    ) -> Result<(), Refusal> {
        let Some(rate) = policy.client_rate else { return Ok(()) };
        let client = client_of(address, setup);
        match client_tables::charge(self.rows, client, &policy.rate_scope, rate, now) {
            Some(wait) if !setup.trusted.contains(address) => {
                let limit = || format!("{} in {}s", rate.0, rate.1);
                self.name(client, "client_rate", setup, |line| line.text("limit", limit()));
                Err(Overload::ClientRate.retry_after(wait))
            }
            _ => Ok(()),
        }
    }

    fn name(
        &self,
        client: IpAddr,
        key: &'static str,
        setup: &Setup,
        limit: impl FnOnce(&mut Line) -> &mut Line,
    ) {
        let (named, now) = (&mut *self.named.borrow_mut(), monotonic());
        if now >= named.period_ends {
            (named.clients, named.period_ends) = (HashSet::new(), now + PERIOD);
        }
        if named.clients.len() >= MOST_NAMED || !named.clients.insert((key, client)) {
            return named.left_out += 1;
        }
        let mut name = format_ip(client);
        if client.is_ipv6() {
            name.extend(format!("/{}", setup.client_prefix).bytes());
        }
        let mut line = logs::log(Level::Warning, &format!("refusing a client past limits.{key}"));
        limit(line.text("client", name));
        if named.left_out > 0 {
            line.number("repeats_not_logged", std::mem::take(&mut named.left_out));
        }
    }
}
