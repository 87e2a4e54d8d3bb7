//! Requests that wait for the same thing, with their clients taking turns.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

struct Client<W> {
    /// By request number, and so in order of arrival.
    requests: BTreeMap<u64, W>,
    /// The client's key in `turns`. `since` is when it began to wait for its turn.
    place: u64,
    since: f64,
    /// The line's `clock` when this client's number of requests last changed.
    counted: u64,
}

/// A fair queue. Each client's requests keep their order, and after each is served the client goes
/// to the back.
///
/// So a client's next request waits for at most one request of each other client, however many
/// those have sent.
pub struct Line<W> {
    clients: HashMap<IpAddr, Client<W>>,
    turns: BTreeMap<u64, IpAddr>,
    by_count: BTreeSet<(usize, u64, IpAddr)>,
    clock: u64,
    pub length: usize,
}

impl<W: Clone> Line<W> {
    pub fn new() -> Self {
        let (clients, turns, by_count) = Default::default();
        Self { clients, turns, by_count, clock: 0, length: 0 }
    }

    /// When the next client began to wait for its turn, in microseconds.
    pub fn turn(&self) -> Option<u64> {
        Some((self.clients.get(self.turns.values().next()?)?.since * 1e6) as u64)
    }

    pub fn add(&mut self, client: IpAddr, number: u64, request: W, now: f64) {
        self.change(client, now, |requests| requests.insert(number, request));
    }

    pub fn remove(&mut self, client: IpAddr, number: u64) {
        self.change(client, 0.0, |requests| requests.remove(&number));
    }

    fn change(
        &mut self,
        ip: IpAddr,
        since: f64,
        edit: impl FnOnce(&mut BTreeMap<u64, W>) -> Option<W>,
    ) {
        self.clock += 1;
        let new = Client { requests: BTreeMap::new(), place: self.clock, since, counted: 0 };
        let mut client = self.clients.remove(&ip).unwrap_or(new);
        self.by_count.remove(&(client.requests.len(), client.counted, ip));
        self.length -= client.requests.len();
        edit(&mut client.requests);
        self.length += client.requests.len();
        if client.requests.is_empty() {
            self.turns.remove(&client.place);
        } else {
            self.turns.insert(client.place, ip);
            self.by_count.insert((client.requests.len(), self.clock, ip));
            self.clients.insert(ip, Client { counted: self.clock, ..client });
        }
    }

    /// Moves the next client to the back, and returns its first request, which the caller must
    /// remove.
    pub fn take_turn(&mut self, now: f64) -> Option<W> {
        let (_, ip) = self.turns.pop_first()?;
        let client = self.clients.get_mut(&ip)?;
        self.clock += 1;
        (client.place, client.since) = (self.clock, now);
        self.turns.insert(self.clock, ip);
        client.requests.values().next().cloned()
    }

    /// The latest request of the client that has the most requests.
    pub fn last_of_the_greediest(&self) -> Option<W> {
        self.clients.get(&self.by_count.last()?.2)?.requests.values().next_back().cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_take_turns_and_the_greediest_gives_way() {
        let (mut line, clients) = (Line::new(), [1, 1, 1, 2, 3, 2].map(|n| IpAddr::from([n; 4])));
        for (number, client) in (0..).zip(clients) {
            line.add(client, number, number, 1.0);
        }
        assert_eq!(line.last_of_the_greediest(), Some(2));
        let mut served = Vec::new();
        while let Some(number) = line.take_turn(2.0) {
            line.remove(clients[number as usize], number);
            served.push(number);
        }
        assert_eq!((served, line.length, line.turn()), (vec![0, 3, 4, 1, 5, 2], 0, None));
    }
}
