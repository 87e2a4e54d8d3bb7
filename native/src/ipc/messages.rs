//! What control and a worker say to each other. docs/internals/workers.md is the contract.

use serde::{Deserialize, Serialize, de::Error as _};

use super::snapshot::Snapshot;

pub const CONTRACT: u32 = 1;

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ToWorker {
    /// `decode` reads a snapshot separately, because serde copies a whole tagged message to find
    /// its kind.
    #[serde(skip)]
    Snapshot(Box<Snapshot>),
    RelayOpened {
        ticket: u64,
        #[serde(default)]
        shortage: bool,
    },
    ServeRelay {
        pool: String,
        backend: String,
    },
    Waited {
        ticket: u64,
        by_all: bool,
    },
    Stop {
        at_once: bool,
    },
    Retire,
    Pause,
    Resume,
    /// A kind that only a later release knows.
    #[serde(other)]
    Unknown,
}

pub fn decode(data: &[u8]) -> Result<ToWorker, rmp_serde::decode::Error> {
    #[derive(Deserialize)]
    struct Any<'a> {
        kind: &'a str,
    }
    if rmp_serde::from_slice::<Any>(data)?.kind != "snapshot" {
        return rmp_serde::from_slice(data);
    }
    let snapshot: Box<Snapshot> = rmp_serde::from_slice(data)?;
    if snapshot.setup.as_ref().is_some_and(|setup| !setup.is_whole()) {
        return Err(rmp_serde::decode::Error::custom("the setup names a part that it lacks"));
    }
    Ok(ToWorker::Snapshot(snapshot))
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ToControl<'a> {
    Hello { contract: u32, engine: &'a str, release: &'a str },
    Applied { serial: u64, done: bool },
    Failed { pool: &'a str, backend: &'a str },
    OpenRelay { ticket: u64, pool: &'a str, backend: &'a str },
    Visits { pool: &'a str, visits: &'a [(u64, u64, u8)] },
    Confirm { ticket: u64 },
    CatchUp { ticket: u64 },
    Troubled { pool: &'a str, trouble: Trouble },
    Traffic { backends: Vec<Activity<'a>> },
}

/// Ways in which a worker can see that a pool is losing sessions.
#[derive(Clone, Copy, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Trouble {
    Unlearned,
    Unknown,
    Clash,
    Nested,
}

/// The event of a visit.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Seen {
    Request,
    Requests,
    Active,
    Tunnel,
    Issued,
    Replaced,
    Ended,
}

/// A request that a backend did not answer.
#[derive(Serialize)]
pub struct Failure {
    pub client: u64,
    pub sent: f64,
    pub proven: bool,
}

#[derive(Serialize)]
pub struct Activity<'a> {
    pub pool: &'a str,
    pub backend: &'a str,
    pub heard: f64,
    pub answered: f64,
    pub failures: Vec<Failure>,
}
