//! What comes first on a connection: its admission, a PROXY header, and then TLS.

use std::cell::OnceCell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use rustls::ServerConfig;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::task::spawn_local;

use super::admission::{Admission, Count, Counted, Place};
use super::client_limits::{Claim, client_of};
use super::http::forwarding::{Identity, Sender};
use super::refusal::{Overload, Refusal};
use super::routes::Routes;
use super::shared::Shared;
use super::tls::serving;
use super::wire::Wire;
use super::{http, http2, tcp};
use crate::dialling::{describe, within};
use crate::ipc::snapshot::Listener;
use crate::logs::{self, Level, Throttle};
use crate::proxy_protocol::{self, Ends};
use crate::shortages;

/// A listener, with the routes from the same snapshot. A listener refers to its route by a number
/// that is valid only among those routes, and a handshake may outlast the snapshot.
pub struct Binding {
    pub listener: Rc<Listener>,
    pub routes: Rc<Routes>,
    pub tls: Option<Arc<ServerConfig>>,
    pub complaints: Rc<Throttle>,
    /// The listening socket's port.
    pub port: u16,
}

/// What a connection counts against the worker's limit and against its client's, until it is
/// dropped.
pub struct Seat {
    _place: Place,
    _claim: Option<Claim>,
}

impl Seat {
    pub fn for_a_peer(admission: &'static Admission) -> Self {
        Self { _place: admission.place(None), _claim: None }
    }
}

pub struct Accepted {
    pub wire: Wire,
    pub sender: Sender,
    pub seat: Seat,
    peer: SocketAddr,
    /// What a PROXY header said.
    pub proxied: Option<Box<Ends>>,
}

impl Accepted {
    pub fn ends(&self) -> Ends {
        let own = Ends { source: self.peer, destination: self.wire.local_address(), tls: false };
        self.proxied.as_deref().copied().unwrap_or(own)
    }
}

/// The outcome of a client's claim. A refusal comes with a `Counted` if the connection may stay to
/// be told why.
type Claimed = Result<Option<Claim>, (Refusal, Option<Counted>)>;

struct Arrival {
    peer: SocketAddr,
    proxied: Option<Ends>,
}

impl Arrival {
    fn address(&self) -> std::net::IpAddr {
        self.proxied.map_or(self.peer, |ends| ends.source).ip().to_canonical()
    }

    fn claim(&self, shared: &'static Shared) -> Claimed {
        shared.limits.claim(self.address(), &shared.routes().setup).map_err(|refusal| {
            shared.admission.count_refusal(&refusal);
            (refusal, shared.admission.may_explain())
        })
    }
}

pub fn take(shared: &'static Shared, binding: &Rc<Binding>, socket: TcpStream, peer: SocketAddr) {
    let (listener, admission) = (&binding.listener, &shared.admission);
    // A health check's connection has often been reset already.
    if listener.tcp.is_some() && socket.peer_addr().is_err() {
        return;
    }
    let arrival = Arrival { peer, proxied: None };
    if listener.certificates.is_empty() && listener.proxies.is_none() {
        let claimed = arrival.claim(shared);
        return admit(shared, binding, Wire::plain(socket), arrival, claimed);
    }
    // Check the limit first, as a handshake costs too much to spend on a connection that is then
    // refused.
    if admission.admits(admission.count(Count::Greeting)) {
        let (binding, greeting) = (binding.clone(), admission.add(Count::Greeting));
        spawn_local(async move {
            if let Err(error) = greet(shared, &binding, socket, arrival).await {
                complain(&binding, peer, &error);
            }
            drop(greeting);
        });
    }
}

async fn greet(
    shared: &'static Shared,
    binding: &Binding,
    mut socket: TcpStream,
    mut arrival: Arrival,
) -> io::Result<()> {
    let (listener, timeout) = (&binding.listener, binding.listener.handshake_timeout);
    if let Some(proxies) = &listener.proxies {
        if !proxies.contains(arrival.address()) {
            return Err(unwelcome(
                "this listener takes the PROXY protocol, from trusted_proxies only",
            ));
        }
        arrival.proxied = within(timeout, read_proxy_header(&mut socket)).await?;
    }
    // A connection counts against its client's limit during the handshake too, so the claim is made
    // first.
    let claimed = arrival.claim(shared);
    let wire = match &binding.tls {
        _ if matches!(claimed, Err((_, None))) => return Ok(()),
        _ if listener.certificates.is_empty() => Wire::plain(socket),
        Some(config) => within(timeout, serving::shake_hands(socket, config)).await?,
        None => return Err(unwelcome("no certificate is loaded")),
    };
    admit(shared, binding, wire, arrival, claimed);
    Ok(())
}

fn unwelcome(reason: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, reason)
}

fn complain(binding: &Binding, peer: SocketAddr, error: &io::Error) {
    if error.kind() == ErrorKind::InvalidInput {
        binding.complaints.log(Level::Warning, "refused a connection", |line| {
            line.ip("sender", peer.ip()).text("reason", error.to_string())
        });
    } else if !shortages::note(error) {
        // It may be a health check that connects and closes.
        logs::log(Level::Debug, "no handshake")
            .ip("sender", peer.ip())
            .text("reason", describe(error));
    }
}

/// Takes exactly the header from the socket: a ClientHello may be right behind it.
async fn read_proxy_header(socket: &mut TcpStream) -> io::Result<Option<Ends>> {
    let mut header = Vec::new();
    loop {
        let known = header.len();
        header.resize(known + 256, 0);
        let ahead = socket.peek(&mut header[known..]).await?;
        if ahead == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let length = proxy_protocol::length(&header[..known + ahead]).map_err(unwelcome)?;
        header.truncate(length.unwrap_or(usize::MAX).min(known + ahead));
        socket.read_exact(&mut header[known..]).await?;
        if Some(header.len()) == length {
            return proxy_protocol::parse(&header).map_err(unwelcome);
        }
    }
}

fn admit(
    shared: &'static Shared,
    binding: &Binding,
    wire: Wire,
    arrival: Arrival,
    claimed: Claimed,
) {
    let (admission, routes, address) = (&shared.admission, shared.routes(), arrival.address());
    let (claim, refused) = match claimed {
        Ok(claim) if admission.admits(0) => (claim, None),
        Ok(claim) => (claim, Some((Overload::Connections.into(), admission.may_explain()))),
        Err(refused) => (None, Some(refused)),
    };
    let client =
        (!routes.setup.trusted.contains(address)).then(|| client_of(address, &routes.setup));
    let Arrival { peer, proxied } = arrival;
    let sender = Sender {
        identity: Identity {
            address,
            https: wire.is_secure() || proxied.is_some_and(|ends| ends.tls),
        },
        listener: binding.listener.clone(),
        local: OnceCell::new(),
        port: proxied.map_or(binding.port, |ends| ends.destination.port()),
    };
    let seat = Seat { _place: admission.place(client), _claim: claim };
    let accepted = Accepted { wire, sender, seat, peer, proxied: proxied.map(Box::new) };
    match (binding.listener.tcp, refused) {
        (Some(route), refused) => {
            spawn_local(tcp::serve(
                shared,
                accepted,
                binding.routes.clone(),
                route,
                refused.map(|it| it.0),
            ));
        }
        (None, None) => drop(spawn_local(Box::pin(http::client::serve(shared, accepted)))),
        (None, Some((_, None))) => {}
        (None, Some((refusal, Some(counted)))) if accepted.wire.has_agreed_on_http2() => {
            http2::client::spawn(shared, accepted, Some((refusal, counted)));
        }
        (None, Some((refusal, Some(counted)))) => {
            spawn_local(http::client::turn_away(shared, accepted, refusal, counted));
        }
    }
}
