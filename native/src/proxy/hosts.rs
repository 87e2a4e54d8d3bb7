//! The hosts in the index of routes that a request's host matches.

use crate::http1::request::split_authority;
use crate::text::Text;

/// No route names a longer ending.
const LONGEST: usize = 260;

/// In lower case, and with no port or final dot. None if it is not the name of a host.
pub fn name(authority: &[u8]) -> Option<Vec<u8>> {
    let (name, _) = split_authority(authority).filter(|(name, _)| !name.ends_with(b".."))?;
    Some(name.without_final(b'.').to_ascii_lowercase())
}

/// The empty host, the name, and each ending of it that begins with a dot.
pub fn patterns(name: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let tail = &name[name.len().saturating_sub(LONGEST)..];
    [b"", name].into_iter().chain(memchr::memchr_iter(b'.', tail).map(|at| &tail[at..]))
}
