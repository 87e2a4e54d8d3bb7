//! Making a connection to one backend, through a peer if only this balancer's path is broken.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::rc::Rc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::backend::Backend;
use super::control::ControlLink;
use super::tls::connecting::{Connectors, Protocol, Secure};
use super::wire::Wire;
use crate::alarms::monotonic;
use crate::dialling::{self, within};
use crate::ipc::counters::{self, ERRORS, RELAYS};
use crate::ipc::snapshot::{Endpoint, Setup};
use crate::logs::{Level, Throttle};
use crate::shortages::{self, Resource, is_shortage};

/// Seconds that one turn of the event loop takes at most, even on a starved machine.
const LONGEST_TURN: f64 = 1.0;

/// What a peer sends down a relay once it has reached the backend.
pub const CONFIRMED: u8 = 1;

#[derive(Clone, Copy)]
pub struct Dial<'a> {
    pub backend: &'a Backend,
    pub setup: &'a Setup,
    pub timeout: f64,
    pub protocol: Protocol,
    /// Bytes to send first, ahead of TLS, such as a PROXY header.
    pub preamble: &'a [u8],
}

pub struct Dialled {
    pub wire: Wire,
    pub is_relayed: bool,
}

pub struct Dialler {
    control: &'static ControlLink,
    /// The backends of every pool.
    pub backends: RefCell<Vec<Rc<Backend>>>,
    pub connectors: Connectors,
    /// When idle HTTP/2 connections were last closed, which takes effect only once their tasks run.
    multiplexers_closed: Cell<f64>,
    complaints: Throttle,
}

impl Dialler {
    pub fn new(control: &'static ControlLink) -> Self {
        let (backends, connectors, multiplexers_closed) = Default::default();
        Self { control, backends, connectors, multiplexers_closed, complaints: Throttle::new(10.0) }
    }

    /// After a reload, read the system's certificate authorities again, and let throttled errors be
    /// logged afresh.
    pub fn reconfigure(&self) {
        self.connectors.forget();
        self.complaints.forget();
    }

    pub async fn dial(&self, dial: Dial<'_>) -> io::Result<Dialled> {
        let mut may_free = true;
        loop {
            match self.dial_once(dial).await {
                Err(error) if may_free && self.free(&error, &dial.backend.spec().endpoint) => {
                    shortages::note(&error);
                    may_free = false;
                    tokio::task::yield_now().await; // for the tasks of HTTP/2 connections to end
                }
                outcome => return outcome,
            }
        }
    }

    /// Closes the idle connections that use the resource which has run out. Returns whether there
    /// were any.
    ///
    /// Each destination has the whole range of local ports to itself. So to free a port, only the
    /// connections to the `wanted` endpoint are closed.
    fn free(&self, error: &io::Error, wanted: &Endpoint) -> bool {
        let Some(resource) = shortages::resource_of(error) else { return false };
        let is_for_a_port = resource == Resource::Ports;
        let is_same = |its: &Endpoint| {
            its.port == wanted.port && its.ips.iter().any(|ip| wanted.ips.contains(ip))
        };
        let mut freed = false;
        for backend in self.backends.borrow().iter() {
            if !is_for_a_port || is_same(&backend.spec().endpoint) {
                freed |= backend.idle.close(is_for_a_port);
                if backend.multiplexers.close_idle(is_for_a_port) {
                    self.multiplexers_closed.set(monotonic());
                }
            }
        }
        // Another dial in this turn of the event loop may have been the one to close them.
        freed || monotonic() < self.multiplexers_closed.get() + LONGEST_TURN
    }

    async fn dial_once(&self, dial: Dial<'_>) -> io::Result<Dialled> {
        let (backend, spec) = (dial.backend, dial.backend.spec());
        let secure = self.connectors.for_backend(&spec, dial.protocol, dial.setup)?;
        let mut direct_error = None;
        if !spec.relayed {
            let deadline = monotonic() + dial.timeout;
            let direct = async {
                let socket = dialling::connect(&spec.endpoint, dial.timeout).await?;
                within(deadline - monotonic(), greet(socket, dial.preamble, &secure)).await
            };
            let error = match direct.await {
                Ok(wire) => return Ok(Dialled { wire, is_relayed: false }),
                Err(error) if is_shortage(&error) => return Err(error),
                Err(error) => error,
            };
            self.control.connection_failed(&backend.pool, &backend.name);
            if dialling::is_tls_error(&error)
                || backend.spec().down
                || !self.control.has_peers.get()
            {
                return Err(error);
            }
            direct_error = Some(error);
        }
        match Box::pin(self.through_a_peer(dial, &secure)).await {
            Ok(wire) => Ok(Dialled { wire, is_relayed: true }),
            // A peer might have reached the backend, so report the shortage, and not the direct
            // error, which would cause a failover.
            Err(error) if is_shortage(&error) => Err(error),
            Err(error) => Err(direct_error.unwrap_or(error)),
        }
    }

    async fn through_a_peer(&self, dial: Dial<'_>, secure: &Option<Secure>) -> io::Result<Wire> {
        let backend = dial.backend;
        loop {
            let began = monotonic();
            let attempt = within(dial.timeout, async {
                let mut socket =
                    dialling::adopt(self.control.open_relay(&backend.pool, &backend.name).await?)?;
                if socket.read_u8().await.ok() != Some(CONFIRMED) {
                    return Err(io::Error::other("the peer cannot reach it either"));
                }
                greet(socket, dial.preamble, secure).await
            });
            match attempt.await {
                // Control opens no relay while it restarts, so a timeout during a restart is not
                // the backend's fault. Try again.
                Err(error)
                    if error.kind() == ErrorKind::TimedOut
                        && began < self.control.away_until.get() => {}
                outcome => return outcome.inspect(|_| backend.row.add(RELAYS, 1)),
            }
        }
    }

    pub fn blame(&self, backend: &Backend, kind: counters::ErrorKind, message: &str, reason: &str) {
        backend.row.add(ERRORS + kind as usize, 1);
        self.complaints.log(Level::Warning, message, |line| {
            line.text("pool", &*backend.pool).text("backend", &backend.name).text("reason", reason)
        });
    }

    pub fn shed(&self, error: &io::Error) {
        let reason = dialling::describe(error);
        self.complaints.log(Level::Error, "refusing requests", |line| line.text("reason", reason));
    }

    pub fn give_up_on_tunnels(&self, backend: &Backend) {
        self.complaints.log(Level::Warning, "closing the tunnels of a frozen backend", |line| {
            line.text("pool", &*backend.pool).text("backend", &backend.name)
        });
    }
}

/// Sends the preamble and does any TLS handshake, on a socket that has reached the backend. Through
/// a relay, TLS is still end to end.
async fn greet(
    mut socket: TcpStream,
    preamble: &[u8],
    secure: &Option<Secure>,
) -> io::Result<Wire> {
    socket.write_all(preamble).await?;
    match secure {
        Some(secure) => Box::pin(secure.shake_hands(socket)).await,
        None => Ok(Wire::plain(socket)),
    }
}
