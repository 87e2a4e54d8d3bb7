//! Who a client is: one address, and so one key, however a proxy spelled it.
//!
//! An IPv4-mapped address is always held as the IPv4 address that it is.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Deserialize;
use serde_bytes::ByteBuf;

use crate::text::{self, Text};

/// The address in `text`, which may have quotes, brackets, a zone or a port round it.
pub fn parse_ip(mut text: &[u8]) -> Option<IpAddr> {
    while let [b' ' | b'\t' | b'"', inner @ ..] | [inner @ .., b' ' | b'\t' | b'"'] = text {
        text = inner;
    }
    let address: IpAddr = text::parse(text).or_else(|| text::parse(undecorated(text)?))?;
    Some(address.to_canonical())
}

fn undecorated(text: &[u8]) -> Option<&[u8]> {
    if let Some(bracketed) = text.strip_prefix(b"[") {
        let (inner, rest) = bracketed.split_at_first(b']')?;
        let is_sound = rest.is_empty() || rest.strip_prefix(b":").is_some_and(Text::is_number);
        return is_sound.then(|| inner.before(b'%'));
    }
    if let Some((address, _zone)) = text.split_at_first(b'%') {
        return Some(address);
    }
    let colon = memchr::memrchr(b':', text)?;
    text[colon + 1..].is_number().then(|| &text[..colon])
}

pub fn with_packed<T>(address: IpAddr, take: impl FnOnce(&[u8]) -> T) -> T {
    match address {
        IpAddr::V4(address) => take(&address.octets()),
        IpAddr::V6(address) => take(&address.octets()),
    }
}

/// Appends an address as inet_ntop writes it, which is the text that is hashed.
pub fn push_ip(to: &mut Vec<u8>, address: IpAddr) {
    match address {
        IpAddr::V4(address) => {
            for octet in address.octets() {
                to.extend_from_slice(itoa::Buffer::new().format(octet).as_bytes());
                to.push(b'.');
            }
            to.pop();
        }
        IpAddr::V6(address) if (1 << 16..1 << 32).contains(&address.to_bits()) => {
            to.extend_from_slice(b"::");
            push_ip(to, Ipv4Addr::from_bits(address.to_bits() as u32).into());
        }
        IpAddr::V6(address) => to.extend_from_slice(address.to_string().as_bytes()),
    }
}

pub fn format_ip(address: IpAddr) -> Vec<u8> {
    let mut text = Vec::with_capacity(16);
    push_ip(&mut text, address);
    text
}

pub fn masked(address: IpAddr, ipv4_prefix: u8, ipv6_prefix: u8) -> IpAddr {
    let mask = |prefix: u8| !u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
    match address {
        IpAddr::V4(ip) => {
            Ipv4Addr::from_bits(ip.to_bits() & (mask(ipv4_prefix) >> 96) as u32).into()
        }
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() & mask(ipv6_prefix)).into(),
    }
}

#[derive(Deserialize)]
struct Network {
    address: ByteBuf,
    length: u8,
}

/// A set of networks. A lookup costs one step for each distinct prefix length.
#[derive(Deserialize)]
#[serde(from = "Vec<Network>")]
pub struct Networks(BTreeMap<u8, BTreeSet<IpAddr>>);

impl From<Vec<Network>> for Networks {
    fn from(networks: Vec<Network>) -> Self {
        let mut by_length = BTreeMap::<u8, BTreeSet<IpAddr>>::new();
        for Network { address, length } in networks {
            let narrow = <[u8; 4]>::try_from(&address[..]).map(IpAddr::from);
            if let Ok(ip) = narrow.or_else(|_| <[u8; 16]>::try_from(&address[..]).map(IpAddr::from))
            {
                by_length.entry(length).or_default().insert(masked(ip, length, length));
            }
        }
        Self(by_length)
    }
}

impl Networks {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|(length, set)| set.contains(&masked(address, *length, *length)))
    }
}

/// The clients in a Forwarded header (RFC 7239 5.2), as X-Forwarded-For would list them.
///
/// Quotes are paired from the right, as a client may have left one open on the left.
pub fn forwarded_nodes(forwarded: &[u8]) -> Vec<u8> {
    let (mut plain, mut is_quoted) = (forwarded.to_vec(), false);
    for at in (0..plain.len()).rev() {
        match plain[at] {
            b'"' => is_quoted = !is_quoted || plain[..at].ends_with(b"\\"),
            b',' | b';' if is_quoted => plain[at] = b'_',
            _ => {}
        }
    }
    let nodes = plain.parts(b',').map(|element| {
        let mut named = element.parts(b';').filter_map(|pair| pair.trimmed().after_word("for="));
        named.find(|node| !node.is_empty()).unwrap_or(b"unknown")
    });
    nodes.collect::<Vec<_>>().join(&b',')
}

/// The client behind a trusted `proxy`: the rightmost entry that is not itself trusted.
///
/// Anybody could have written the entries to the left of that one, or to the left of one that is
/// not an address.
pub fn forwarded_client(forwarded_for: &[u8], proxy: IpAddr, trusted: &Networks) -> IpAddr {
    let entries = forwarded_for.parts(b',').rev().filter(|entry| !entry.trimmed().is_empty());
    let mut client = proxy;
    for address in entries.map_while(parse_ip) {
        client = address;
        if !trusted.contains(client) {
            break;
        }
    }
    client
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_one_text_however_it_is_spelled() {
        for (spelled, text) in [
            ("\"[2001:DB8::0:1%eth0]:80\"", "2001:db8::1"),
            ("::ffff:192.0.2.1", "192.0.2.1"),
            (" 192.0.2.1:8080", "192.0.2.1"),
            ("::c000:201", "::192.0.2.1"),
            ("::1", "::1"),
        ] {
            assert_eq!(format_ip(parse_ip(spelled.as_bytes()).unwrap()), text.as_bytes());
        }
        assert_eq!(parse_ip(b"192.0.2.01"), None);
    }
}
