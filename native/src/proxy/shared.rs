//! What all of a worker's connections have in common.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::admission::Admission;
use super::client_limits::ClientLimits;
use super::control::ControlLink;
use super::dialler::Dialler;
use super::routes::Routes;
use crate::ipc::counters::Row;
use crate::ipc::snapshot::Listener;

/// How far the worker is towards exiting. Every alarm rings when the phase changes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Serving,
    /// Each connection is asked to close, and none is closed early.
    Retiring,
    /// What is in flight is finished.
    Stopping,
    Cutting,
}

pub struct Shared {
    pub control: &'static ControlLink,
    /// The row for counts that belong to no pool.
    pub row: Rc<Row>,
    pub admission: Admission,
    pub limits: ClientLimits,
    pub dialler: Dialler,
    pub phase: Cell<Phase>,
    /// How many pools share this worker's connections.
    pub pools: Cell<usize>,
    pub routes: RefCell<Rc<Routes>>,
}

impl Shared {
    /// The routes and the setup of the latest snapshot.
    pub fn routes(&self) -> Rc<Routes> {
        self.routes.borrow().clone()
    }

    pub fn is_cutting(&self) -> bool {
        self.phase.get() == Phase::Cutting
    }

    /// Whether the clients of this listener are to be asked to connect afresh.
    pub fn wants_rid_of(&self, listener: &Listener) -> bool {
        let routes = self.routes.borrow();
        let is_it =
            |each: &Rc<Listener>| std::ptr::eq(&**each, listener) || each.kind() == listener.kind();
        self.phase.get() > Phase::Serving || !routes.setup.listeners.iter().any(is_it)
    }
}
