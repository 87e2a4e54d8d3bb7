//! The hosts in the index of routes that a request's host matches.

use crate::http1::request::split_authority;
use crate::text::Text;

/// No route's host has a longer suffix than this.
const LONGEST: usize = 260;

/// The host's name in lower case, with no port or final dot. None if `authority` is not a valid
/// host.
pub fn name(authority: &[u8]) -> Option<Vec<u8>> {
    let (name, _) = split_authority(authority).filter(|(name, _)| !name.ends_with(b".."))?;
    Some(name.without_final(b'.').to_ascii_lowercase())
}

/// The empty host, the name, and each suffix of it that begins with a dot.
pub fn patterns(name: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let tail = &name[name.len().saturating_sub(LONGEST)..];
    [b"", name].into_iter().chain(memchr::memchr_iter(b'.', tail).map(|at| &tail[at..]))
}
