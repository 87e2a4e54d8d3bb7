//! A request's head, as a backend gets it.
//!
//! The target and the end-to-end headers are passed on as they came. Hop-by-hop headers stop here
//! (RFC 9110 7.6.1). Only a trusted proxy may say who the client is.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashSet;
use std::net::IpAddr;
use std::rc::Rc;

use crate::http1::request::Request;
use crate::http1::syntax::{self, Length, push_field};
use crate::ipc::snapshot::{Listener, Policy};
use crate::logs::{Level, Throttle};
use crate::proxy::refusal::Refusal;
use crate::routing::clients::{Networks, forwarded_client, forwarded_nodes, push_ip};
use crate::text::{Text, append};

const FOR: &str = "X-Forwarded-For";
const PROTO: &str = "X-Forwarded-Proto";
const HOST: &str = "X-Forwarded-Host";

thread_local!(static COMPLAINTS: Throttle = Throttle::new(3600.0));

/// Who a client is, and whether it used HTTPS.
#[derive(Clone, Copy)]
pub struct Identity {
    pub address: IpAddr,
    pub https: bool,
}

impl Identity {
    pub fn scheme(self) -> &'static [u8] {
        if self.https { b"https" } else { b"http" }
    }
}

/// The other end of a client connection, which may be a proxy for many clients.
pub struct Sender {
    pub identity: Identity,
    pub listener: Rc<Listener>,
    /// Our own HOST:PORT, which is looked up when a request first names no host.
    pub local: OnceCell<String>,
    /// The port that the client connected to.
    pub port: u16,
}

impl Sender {
    /// An HTTP/1.0 request that names no host gets our own address.
    pub fn host_of<'a>(&'a self, request: &'a Request) -> &'a [u8] {
        request.named_host().or(self.local.get().map(String::as_bytes)).unwrap_or_default()
    }
}

/// A quick filter for the header names that a policy may not simply pass on. A name's *shape* is
/// its first letter and its length.
///
/// Most headers have none of these shapes, and so need not be compared with any name.
pub struct Shapes([u64; 32]);

impl Shapes {
    pub fn of(Policy { claims, request_headers, .. }: &Policy) -> Self {
        let ours =
            [FOR, PROTO, HOST, "trailer", "content-length"].into_iter().chain(syntax::HOP_BY_HOP);
        let lists = [&claims.names, &claims.forbidden, &request_headers.remove];
        let theirs = lists.into_iter().flatten().chain([&claims.client]).map(|name| &name[..]);
        let mut shapes = Self([0; 32]);
        for (letter, length) in ours.map(str::as_bytes).chain(theirs).map(shape) {
            shapes.0[letter] |= length;
        }
        claims.prefixes.iter().for_each(|prefix| shapes.0[shape(prefix).0] = u64::MAX);
        shapes
    }

    fn has(&self, name: &[u8]) -> bool {
        let (letter, length) = shape(name);
        self.0[letter] & length != 0
    }
}

fn shape(name: &[u8]) -> (usize, u64) {
    (name.first().map_or(0, plain) as usize % 32, 1 << (name.len() % 64))
}

pub struct Forwarded {
    /// The head for the backend, without its blank line.
    pub head: Vec<u8>,
    pub client: Identity,
    pub logs_connection_in: bool,
}

/// NTLM, Negotiate and Kerberos authenticate a whole connection, and not one request (RFC 4559 6).
pub fn logs_connection_in(request: &Request) -> bool {
    let is_one = |value: &[u8]| {
        ["ntlm", "negotiate", "kerberos"].iter().any(|x| value.after_word(x).is_some())
    };
    request.headers("authorization").any(is_one)
}

pub fn forward(
    request: &Request,
    sender: &Sender,
    (policy, shapes): (&Policy, &Shapes),
    trusted: &Networks,
) -> Result<Forwarded, Refusal> {
    let (host, edits) = (sender.host_of(request), &policy.request_headers);
    // With one of these characters, a URL that a backend builds from the Host would name another
    // host or path.
    if host.iter().any(|byte| matches!(byte, 0..=b' ' | 0x7f | b'/' | b'?' | b'#' | b'@' | b'\\')) {
        return Err(Refusal::new(400, "the request's Host is not a host")); // RFC 9112 3.2
    }
    let (is_trusted, options) = (trusted.contains(sender.identity.address), options(request));
    let mut head = Vec::with_capacity(request.size() + 128);
    append(&mut head, &[request.method(), b" ", request.target(), b" HTTP/1.1\r\n"]);
    let own_host = request.named_host().is_none().then_some((&b"Host"[..], host));
    for (name, value) in own_host.into_iter().chain(request.fields()) {
        let crosses = if options.is_empty() && !shapes.has(name) {
            true
        } else if name.is(PROTO) || name.is(HOST) {
            is_trusted && !edits.removes(name)
        } else {
            let is_option = !options.is_empty() && options.contains(&name.to_ascii_lowercase());
            !name.is(FOR) && !is_option && crosses(name, policy, is_trusted)
        };
        if crosses {
            push_field(&mut head, name, value);
        }
    }

    let mut client = sender.identity;
    let chain =
        if is_trusted { believe(request, policy, trusted, &mut client) } else { Cow::default() };
    if !edits.removes(FOR.as_bytes()) {
        append(
            &mut head,
            &[FOR.as_bytes(), b": ", &chain, if chain.is_empty() { b"" } else { b", " }],
        );
        push_ip(&mut head, sender.identity.address);
        head.extend_from_slice(b"\r\n");
    }
    for (name, value) in [(PROTO, sender.identity.scheme()), (HOST, host)] {
        if !((is_trusted && request.has(name)) || edits.removes(name.as_bytes())) {
            push_field(&mut head, name.as_bytes(), value);
        }
    }
    edits.add.iter().for_each(|(name, value)| push_field(&mut head, name, value));
    if request.length == Length::Chunked {
        head.extend_from_slice(b"Transfer-Encoding: chunked\r\n");
    }
    if !request.upgrade.is_empty() {
        syntax::push_upgrade(&mut head, &request.upgrade);
    }
    Ok(Forwarded { head, client, logs_connection_in: logs_connection_in(request) })
}

/// The further headers that the request's Connection names.
fn options(request: &Request) -> HashSet<Vec<u8>> {
    let is_never_one = |name: &[u8]| {
        name.is("close")
            || name.is("host")
            || name.is("content-length")
            || syntax::is_hop_by_hop(name)
    };
    let named = request.headers("connection").flat_map(syntax::members);
    named.filter(|name| !is_never_one(name)).map(<[u8]>::to_ascii_lowercase).collect()
}

/// Updates `client` from a trusted proxy's headers. Returns the X-Forwarded-For chain so far,
/// without that proxy.
fn believe<'a>(
    request: &'a Request,
    policy: &Policy,
    trusted: &Networks,
    client: &mut Identity,
) -> Cow<'a, [u8]> {
    let filled = |name| request.headers(name).filter(|value| !value.is_empty());
    let mut chain = joined(filled(FOR), b", ");
    let (proxy, header) = (client.address, str::from_utf8(&policy.claims.client).unwrap_or(FOR));
    if !request.has(header) {
        for other in ["X-Real-IP", FOR].into_iter().filter(|other| request.has(other)) {
            let message = format!(
                "a trusted proxy does not send client_ip_header, so its clients count as one; \
                 it does send {other}, so set `client_ip_header: {other}`"
            );
            COMPLAINTS.with(|complaints| complaints.log(Level::Warning, &message, |line| line));
        }
    } else if header.eq_ignore_ascii_case(FOR) {
        client.address = forwarded_client(&chain, proxy, trusted);
    } else {
        let entries = joined(request.headers(header), b",");
        let entries =
            if header == "forwarded" { forwarded_nodes(&entries).into() } else { entries };
        client.address = forwarded_client(&entries, proxy, trusted);
        if chain.is_empty() && client.address != proxy {
            push_ip(chain.to_mut(), client.address);
        }
    }
    if request.has(PROTO) {
        let is_secure =
            |scheme: &[u8]| scheme.after_word("https").or(scheme.after_word("wss")).is_some();
        client.https = filled(PROTO).next().is_some_and(is_secure);
    }
    chain
}

fn joined<'a>(mut values: impl Iterator<Item = &'a [u8]>, between: &[u8]) -> Cow<'a, [u8]> {
    let mut all = Cow::from(values.next().unwrap_or_default());
    values.for_each(|value| append(all.to_mut(), &[between, value]));
    all
}

/// A byte of a name in lower case, or a dash for any punctuation. CGI, WSGI and PHP treat all
/// punctuation alike, so one spelling of a header could pass for another.
fn plain(byte: &u8) -> u8 {
    if byte.is_ascii_alphanumeric() { byte.to_ascii_lowercase() } else { b'-' }
}

fn crosses(name: &[u8], policy: &Policy, is_trusted: bool) -> bool {
    let claims = &policy.claims;
    let begins_as = |start: &[u8]| {
        name.len() >= start.len() && name.iter().zip(start).all(|(x, y)| plain(x) == plain(y))
    };
    let reads_as = |other: &[u8]| name.len() == other.len() && begins_as(other);
    // A request's trailers are dropped, so the Trailer header that announces them is dropped too.
    if syntax::is_hop_by_hop(name)
        || name.is("trailer")
        || policy.request_headers.remove.iter().any(|x| reads_as(x))
    {
        return false;
    }
    if claims.exempt.as_ref().is_some_and(|exempt| exempt.eq_ignore_ascii_case(name)) {
        return true;
    }
    if claims.client.eq_ignore_ascii_case(name) {
        return is_trusted;
    }
    let is_plain = || name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'-');
    if claims.names.iter().any(|x| reads_as(x)) || claims.prefixes.iter().any(|x| begins_as(x)) {
        return is_trusted && is_plain();
    }
    let frames_the_body = reads_as(b"content-length") || reads_as(b"transfer-encoding");
    !claims.forbidden.iter().any(|x| reads_as(x)) && (!frames_the_body || is_plain())
}
