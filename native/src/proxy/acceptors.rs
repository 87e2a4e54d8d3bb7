//! The sockets that one worker accepts on, as snapshots add, change and take them away.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;

use socket2::SockRef;
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, spawn_local};

use super::listener::{self, Binding};
use super::routes::Routes;
use super::shared::Shared;
use super::tls::serving;
use crate::alarms::{NEVER, sleep};
use crate::ipc::snapshot::Listener;
use crate::logs::{self, Level, Throttle};
use crate::{dialling, shortages};

const BACKLOG: usize = 4096;
/// Seconds to pause accepting after a shortage, such as of descriptors.
const REST: f64 = 0.1;

struct Acceptor {
    socket: TcpListener,
    binding: RefCell<Rc<Binding>>,
    /// The listener whose certificates are in use. It is from an earlier snapshot if the latest
    /// certificates could not be loaded.
    loaded: RefCell<Option<Rc<Listener>>>,
}

#[derive(Default)]
pub struct Acceptors {
    /// By the number of each socket's descriptor.
    open: RefCell<HashMap<u64, (Rc<Acceptor>, AbortHandle)>>,
    is_stopped: Cell<bool>,
}

impl Acceptors {
    /// `wanted` maps each socket's number to its listener's. `given` has at least the sockets that
    /// are new.
    pub fn configure(
        &self,
        shared: &'static Shared,
        wanted: &HashMap<u64, usize>,
        mut given: HashMap<u64, TcpListener>,
    ) {
        let (routes, mut old) = (shared.routes(), self.open.take());
        for (number, index) in wanted.iter().filter(|_| !self.is_stopped.get()) {
            let Some(listener) = routes.setup.listeners.get(*index) else { continue };
            let started =
                || given.remove(number).map(|socket| start(shared, socket, listener, &routes));
            if let Some(running) = old.remove(number).or_else(started) {
                running.0.configure(listener, &routes);
                self.open.borrow_mut().insert(*number, running);
            }
        }
        for (acceptor, task) in old.into_values() {
            let name = acceptor.binding.borrow().listener.name.clone();
            acceptor.close(
                shared,
                &task,
                routes.setup.listeners.iter().all(|each| each.name != name),
            );
        }
    }

    /// Stops accepting. If the sockets are closing `for_good`, first accepts the connections in
    /// their listen queues. Otherwise leaves those to other workers.
    pub fn stop(&self, shared: &'static Shared, for_good: bool) {
        self.is_stopped.set(true);
        self.open
            .take()
            .into_values()
            .for_each(|(acceptor, task)| acceptor.close(shared, &task, for_good));
    }
}

fn start(
    shared: &'static Shared,
    socket: TcpListener,
    listener: &Rc<Listener>,
    routes: &Rc<Routes>,
) -> (Rc<Acceptor>, AbortHandle) {
    let complaints = Rc::new(Throttle::new(60.0));
    let binding = Rc::new(Binding {
        listener: listener.clone(),
        routes: routes.clone(),
        tls: None,
        complaints,
        port: socket.local_addr().map_or(0, |address| address.port()),
    });
    let acceptor =
        Rc::new(Acceptor { socket, binding: RefCell::new(binding), loaded: RefCell::default() });
    (acceptor.clone(), spawn_local(acceptor.accept_for_ever(shared)).abort_handle())
}

impl Acceptor {
    fn configure(&self, listener: &Rc<Listener>, routes: &Rc<Routes>) {
        let old = self.binding.borrow().clone();
        let mut tls = old.tls.clone();
        let is_alike = |loaded: &Rc<Listener>| {
            (&loaded.certificates, &loaded.ticket_secret)
                == (&listener.certificates, &listener.ticket_secret)
                && loaded.kind() == listener.kind()
        };
        if !listener.certificates.is_empty() && !self.loaded.borrow().as_ref().is_some_and(is_alike)
        {
            match serving::config(listener) {
                Ok(config) => {
                    (tls, *self.loaded.borrow_mut()) = (Some(config), Some(listener.clone()))
                }
                Err(error) => {
                    let mut line = logs::log(Level::Error, "cannot load certificates");
                    line.text("listener", &listener.name).text("reason", error.to_string());
                }
            }
        }
        let complaints = old.complaints.clone();
        self.binding.replace(Rc::new(Binding {
            listener: listener.clone(),
            routes: routes.clone(),
            tls,
            complaints,
            port: old.port,
        }));
    }

    async fn accept_for_ever(self: Rc<Self>, shared: &'static Shared) {
        // Accepted connections inherit TCP_NODELAY, except those that were already in the listen
        // queue. `accept_those_waiting` sets it on each of those.
        let _ = SockRef::from(&self.socket).set_tcp_nodelay(true);
        self.accept_those_waiting(shared);
        loop {
            let error = poll_fn(|cx| {
                // Free memory is checked once for each batch of connections.
                let mut has_memory = false;
                loop {
                    let (socket, peer) = std::task::ready!(self.socket.poll_accept(cx))?;
                    if !std::mem::replace(&mut has_memory, true) {
                        shortages::require_memory()?;
                    }
                    listener::take(shared, &self.binding.borrow(), socket, peer);
                }
            });
            let Err::<Infallible, io::Error>(error) = error.await;
            if shortages::note(&error) {
                let complaints = self.binding.borrow().complaints.clone();
                complaints.log(Level::Error, "cannot accept connections", |x| {
                    x.text("reason", dialling::describe(&error))
                });
                shared
                    .dialler
                    .backends
                    .borrow()
                    .iter()
                    .for_each(|backend| backend.close_idle(NEVER));
                sleep(REST).await;
            }
        }
    }

    fn accept_those_waiting(&self, shared: &'static Shared) {
        let waiting = std::iter::repeat_with(|| SockRef::from(&self.socket).accept()).take(BACKLOG);
        for (socket, peer) in waiting.map_while(Result::ok) {
            if let (Ok(socket), Some(peer)) = (dialling::adopt(socket), peer.as_socket()) {
                listener::take(shared, &self.binding.borrow(), socket, peer);
            }
        }
    }

    /// Stops accepting. Closing a socket `for_good` would reset the connections in its listen
    /// queue, so those are accepted first.
    fn close(&self, shared: &'static Shared, task: &AbortHandle, for_good: bool) {
        task.abort();
        if for_good {
            self.accept_those_waiting(shared);
        }
    }
}
