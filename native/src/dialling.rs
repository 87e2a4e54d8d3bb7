//! Connecting to a backend, in the one way that requests and relays both use.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::TcpStream;

use crate::alarms::duration;
use crate::ipc::snapshot::Endpoint;
use crate::shortages::{self, Shortage, resource_of};

/// A unix socket is read and written as a TCP one is, so one type serves for both.
pub fn adopt(socket: impl Into<Socket>) -> io::Result<TcpStream> {
    let socket = socket.into();
    socket.set_nonblocking(true)?;
    let _ = socket.set_tcp_nodelay(true); // a unix socket refuses this option
    TcpStream::from_std(socket.into())
}

pub async fn within<T>(seconds: f64, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(duration(seconds), work).await?
}

/// Connects to the first address that answers. If a shortage kept us from trying one address, that
/// is the error, however the others fail.
pub async fn connect(endpoint: &Endpoint, timeout: f64) -> io::Result<TcpStream> {
    if let Some(problem) = &endpoint.problem {
        return Err(io::Error::other(problem.clone()));
    }
    shortages::require_memory()?;
    let mut shortage = None;
    let attempts = async {
        if let Some(path) = &endpoint.path {
            return connect_to(SockAddr::unix(path)?).await;
        }
        let mut last = io::Error::other("it has no address");
        for ip in endpoint.ips.iter().filter_map(|ip| ip.parse::<IpAddr>().ok()) {
            let address = SocketAddr::new(ip, endpoint.port);
            match connect_to(address.into()).await.map_err(|error| diagnose(error, address)) {
                Ok(stream) => return Ok(stream),
                Err(error) if resource_of(&error).is_some() => shortage = Some(error),
                Err(error) => last = error,
            }
        }
        Err(last)
    };
    within(timeout, attempts).await.map_err(|error| shortage.unwrap_or(error))
}

async fn connect_to(address: SockAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    match socket.connect(&address) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    let _ = socket.set_tcp_nodelay(true);
    let stream = TcpStream::from_std(socket.into())?;
    if stream.ready(tokio::io::Interest::WRITABLE).await?.is_write_closed()
        && let Some(error) = stream.take_error()?
    {
        return Err(error);
    }
    Ok(stream)
}

/// Replaces a TCP connection's error with `NoPort`, if it means that no local port is free.
///
/// The same error comes when this host has no address to send from, as when it lacks IPv6.
/// Connecting a UDP socket tells the two apart, because it needs that address too, but takes no TCP
/// port and sends nothing.
fn diagnose(error: io::Error, address: SocketAddr) -> io::Error {
    if !matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::EADDRINUSE | libc::EAGAIN))
    {
        return error;
    }
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None);
    match socket.and_then(|socket| UdpSocket::from(socket).connect(address)) {
        Err(second) if resource_of(&second).is_some() => second,
        Err(second) if second.kind() != ErrorKind::WouldBlock => error,
        _ => io::Error::other(Shortage::NoPort(address)),
    }
}

/// A handshake with a backend has failed, for this reason.
#[derive(Debug)]
pub struct TlsError(pub String);

impl fmt::Display for TlsError {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(&self.0)
    }
}

impl std::error::Error for TlsError {}

pub fn is_tls_error(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<TlsError>())
}

/// A few words for a log line.
pub fn describe(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::TimedOut => "connection timed out".into(),
        ErrorKind::UnexpectedEof => "connection closed".into(),
        _ => match error.to_string().split_once(" (os error") {
            Some((words, _)) => words.to_lowercase(),
            None => error.to_string(),
        },
    }
}
