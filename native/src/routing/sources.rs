//! Finding a session's key in the text of a cookie, a path or a query.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use crate::text::Text;

/// The most cookies of one name that are read from a message. A browser may have one for each path
/// and domain.
pub const MOST_COOKIES: usize = 4;

/// A cookie's value without its quotes, which only some clients send back.
pub fn unquoted(value: &[u8]) -> &[u8] {
    match value.trimmed() {
        [b'"', inner @ .., b'"'] => inner,
        value => value,
    }
}

/// The values of the cookies with this name, in the client's order, which is the longest path
/// first.
pub fn cookie_values<'a>(
    headers: impl Iterator<Item = &'a [u8]>,
    name: &str,
) -> impl Iterator<Item = &'a [u8]> {
    let pairs =
        headers.flat_map(|header| header.parts(b';')).filter_map(|x| x.split_at_first(b'='));
    let named = pairs.filter(move |(its_name, _)| its_name.trimmed() == name.as_bytes());
    named.map(|(_, value)| unquoted(value)).filter(|value| !value.is_empty()).take(MOST_COOKIES)
}

/// The template matches the first segments of a path, each whole, and has None for the key.
///
/// Segments are percent-decoded, as clients differ in what they encode.
pub fn key_in_path<'a>(template: &[Option<String>], path: &'a [u8]) -> Option<Cow<'a, [u8]>> {
    let (mut sent, mut key) = (path.parts(b'/'), None);
    for expected in template {
        let segment: Cow<[u8]> = percent_decode(sent.next()?).into();
        match expected {
            None => key = Some(segment),
            Some(expected) if expected.as_bytes() != &*segment => return None,
            Some(_) => {}
        }
    }
    key
}

/// The first value of this query parameter that is not empty, decoded as in a form.
pub fn parameter(target: &[u8], name: &str) -> Option<Vec<u8>> {
    let decoded = |text: &[u8]| -> Vec<u8> {
        let spaced: Vec<u8> = text.iter().map(|x| if *x == b'+' { b' ' } else { *x }).collect();
        percent_decode(&spaced).collect()
    };
    let pairs = target.split_at_first(b'?')?.1.parts(b'&').filter_map(|x| x.split_at_first(b'='));
    let mut filled = pairs.filter(|(_, value)| !value.is_empty());
    filled.find(|(its_name, _)| decoded(its_name) == name.as_bytes()).map(|(_, x)| decoded(x))
}

/// As nginx reads $arg_NAME: the first parameter of this name that has an equals sign, even if its
/// value is empty.
pub fn argument<'a>(target: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let query = target.before(b'#').split_at_first(b'?')?.1;
    query.parts(b'&').find_map(|pair| pair.after_word(name)?.strip_prefix(b"="))
}
