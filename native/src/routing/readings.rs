//! How a backend could read a path, so that no spelling gets round a route's `allow`.
//!
//! Servers differ in what they decode, fold and drop, and in which order. So no one server is
//! imitated: a path is reduced to the least that any of them keeps. Where the result would depend
//! on the order, as it does with `..`, the path counts as every path that can be made from its
//! segments.

use std::borrow::Cow;

use caseless::Caseless;
use percent_encoding::percent_decode;
use unicode_normalization::char::decompose_compatible;

/// A chain of proxies may each decode once.
const MOST_DECODINGS: usize = 4;

#[derive(Debug, PartialEq)]
pub struct Reading {
    /// None if it could be read as any path.
    pub segments: Option<Vec<String>>,
    /// False if a server might drop some of the segments.
    pub in_order: bool,
}

pub fn read(path: &[u8]) -> Reading {
    let Some(text) = decoded(path) else { return Reading { segments: None, in_order: false } };
    // Cut each segment at a path parameter, or at a character that a server could take for the
    // path's end after decoding.
    let without_tails = text.split('/').flat_map(|each| each.split([';', '?', '#', '\0']).next());
    let whole: Vec<&str> = without_tails.map(str::trim).collect();
    // Windows drops trailing dots and spaces.
    let segments = whole.iter().map(|each| each.trim_end_matches(['.', ' ']));
    let climbs = whole.contains(&"..");
    // To a server that reads it as a URL, what follows two slashes is a host (RFC 3986 4.2).
    let names_a_host = whole.len() > 2 && segments.clone().nth(1) == Some("");
    // Whether an encoded slash is dropped with a path parameter depends on whether the server
    // decodes first or strips parameters first.
    let slashes = memchr::memchr_iter(b'/', path).count();
    let hides_a_slash = text.contains(';') && whole.len() - 1 != slashes;
    Reading {
        segments: Some(segments.filter(|each| !each.is_empty()).map(String::from).collect()),
        in_order: !(climbs || names_a_host || hides_a_slash),
    }
}

/// The path decoded, in lower case, and with plain slashes. None if it is encoded too many times
/// over.
fn decoded(path: &[u8]) -> Option<String> {
    let (mut data, mut decodings) = (Cow::Borrowed(path), 0);
    while let Cow::Owned(plainer) = percent_decode(&data).into() {
        (data, decodings) = (plainer.into(), decodings + 1);
        if decodings > MOST_DECODINGS {
            return None;
        }
    }
    let mut text = String::with_capacity(data.len());
    // Control characters are left out, as URL parsers do with a tab.
    let mut keep = |character| match character {
        '\x01'..='\x1f' | '\x7f' | '\u{feff}' => {}
        '\\' => text.push('/'),
        other => text.push(other),
    };
    for character in data.utf8_chunks().flat_map(|chunk| chunk.valid().chars()) {
        if character.is_ascii() {
            keep(character.to_ascii_lowercase());
        } else {
            decompose_compatible(character, |part| {
                part.to_uppercase().default_case_fold().for_each(&mut keep);
            });
        }
    }
    Some(text)
}
