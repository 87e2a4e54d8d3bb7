//! The header of HAProxy's PROXY protocol, versions 1 and 2.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::text::{self, Text};

const V1: &[u8] = b"PROXY ";
const V1_LONGEST: usize = 107;
const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const V2_FIXED: usize = 16;
// The byte that has the version and the command.
const LOCAL: u8 = 0x20;
const PROXY: u8 = 0x21;
const TYPE_SSL: u8 = 0x20;
const CLIENT_SSL: u8 = 0x01;
const MALFORMED: &str = "the PROXY header is malformed";

/// The two ends of a client's own connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ends {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// Whether the client used TLS.
    pub tls: bool,
}

/// A header of version 2.
pub fn header_for(ends: Ends) -> Vec<u8> {
    let wide = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (family, ips) = match [ends.source, ends.destination].map(|end| end.ip().to_canonical()) {
        [IpAddr::V4(from), IpAddr::V4(to)] => (0x11, [from.octets(), to.octets()].concat()),
        [from, to] => (0x21, [wide(from), wide(to)].concat()),
    };
    let ports = [ends.source.port().to_be_bytes(), ends.destination.port().to_be_bytes()];
    [V2, &[PROXY, family, 0, ips.len() as u8 + 4], &ips, ports.as_flattened()].concat()
}

/// The length of the header that begins with `start`, or None if it is too soon to tell.
pub fn length(start: &[u8]) -> Result<Option<usize>, &'static str> {
    let may_be = |signature: &[u8]| start.iter().zip(signature).all(|(one, other)| one == other);
    if may_be(V2) {
        let stated = start.get(14..V2_FIXED);
        return Ok(stated.map(|size| V2_FIXED + (usize::from(size[0]) << 8) + usize::from(size[1])));
    }
    if !may_be(V1) {
        return Err("there is no PROXY header");
    }
    match start.iter().take(V1_LONGEST).position(|byte| *byte == b'\n') {
        None if start.len() >= V1_LONGEST => Err("the PROXY header is too long"),
        end => Ok(end.map(|at| at + 1)),
    }
}

/// Parses a header. Returns None if the sender speaks for itself and not for a client, as in a
/// health check.
pub fn parse(header: &[u8]) -> Result<Option<Ends>, &'static str> {
    match header.strip_prefix(V2) {
        Some([command, protocol, _, _, body @ ..]) => parse_v2(*command, *protocol, body),
        _ => parse_v1(header),
    }
}

fn parse_v1(header: &[u8]) -> Result<Option<Ends>, &'static str> {
    let line = header.strip_prefix(V1).and_then(|rest| rest.strip_suffix(b"\r\n"));
    let line = line.ok_or(MALFORMED)?;
    if line.starts_with(b"UNKNOWN") {
        return Ok(None);
    }
    let words: Vec<&[u8]> = line.parts(b' ').collect();
    let [family @ (b"TCP4" | b"TCP6"), from, to, from_port, to_port] = words[..] else {
        return Err(MALFORMED);
    };
    let is_word = |ip: &[u8]| !ip.is_empty() && ip.iter().all(u8::is_ascii_graphic);
    let is_port = |port: &[u8]| port.is_number() && port.len() <= 5;
    if !(is_word(from) && is_word(to) && is_port(from_port) && is_port(to_port)) {
        return Err(MALFORMED);
    }
    let ip = |word| {
        let parsed = text::parse::<IpAddr>(word).filter(|ip| ip.is_ipv6() == (family == b"TCP6"));
        parsed.ok_or("the PROXY header has a malformed address")
    };
    let port = |word| text::parse::<u16>(word).ok_or("the PROXY header has a malformed port");
    let (from, to) = (ip(from)?, ip(to)?);
    let (source, destination) = ((from, port(from_port)?).into(), (to, port(to_port)?).into());
    Ok(Some(Ends { source, destination, tls: false }))
}

fn parse_v2(command: u8, protocol: u8, body: &[u8]) -> Result<Option<Ends>, &'static str> {
    let (family, transport) = (protocol >> 4, protocol & 0xf);
    if command == LOCAL {
        return Ok(None);
    }
    if command != PROXY || family > 3 || transport > 2 {
        return Err("the PROXY header has an unknown version, command or protocol");
    }
    let ends = match (family, transport) {
        (1, 1..) => read_ends::<4>(body, IpAddr::from),
        (2, 1..) => read_ends::<16>(body, |ip| Ipv6Addr::from(ip).into()),
        _ => return Ok(None),
    };
    ends.map(Some).ok_or("the PROXY header is too short for its addresses")
}

fn read_ends<const N: usize>(body: &[u8], ip: fn([u8; N]) -> IpAddr) -> Option<Ends> {
    let (from, rest) = body.split_first_chunk()?;
    let (to, rest) = rest.split_first_chunk()?;
    let (from_port, rest) = rest.split_first_chunk()?;
    let (to_port, rest) = rest.split_first_chunk()?;
    Some(Ends {
        source: (ip(*from), u16::from_be_bytes(*from_port)).into(),
        destination: (ip(*to), u16::from_be_bytes(*to_port)).into(),
        tls: says_tls(rest),
    })
}

fn says_tls(mut tlvs: &[u8]) -> bool {
    while let [kind, high, low, value @ ..] = tlvs {
        let size = usize::from(u16::from_be_bytes([*high, *low]));
        if *kind == TYPE_SSL && size > 0 {
            return value.first().is_some_and(|flags| flags & CLIENT_SSL != 0);
        }
        tlvs = value.get(size..).unwrap_or_default();
    }
    false
}
