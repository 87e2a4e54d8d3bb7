//! A backend's Set-Cookie headers, read as a browser reads them (RFC 6265 5.2).

use time::{Date, Month, UtcDateTime};

use crate::http1::request::Request;
use crate::http1::syntax;
use crate::routing::sources::unquoted;
use crate::text::{self, Text};

const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

pub struct SetCookie<'a> {
    pub value: &'a [u8],
    /// Empty if the cookie is for the request's host alone.
    domain: &'a [u8],
    /// None if the cookie takes its path from the request.
    path: Option<&'a [u8]>,
    pub deletes: bool,
}

impl SetCookie<'_> {
    /// The cookie's domain and path, which together with its name identify it (RFC 6265 5.3).
    pub fn scope<'a>(&'a self, request: &'a Request) -> (Vec<u8>, &'a [u8]) {
        let last_slash = memchr::memrchr(b'/', request.path()).filter(|at| *at > 0);
        let directory = last_slash.map(|at| &request.path()[..at]);
        (self.domain.to_ascii_lowercase(), self.path.or(directory).unwrap_or(b"/"))
    }
}

pub fn named<'a>(head: &'a [u8], name: &str) -> impl Iterator<Item = SetCookie<'a>> {
    let cookies = syntax::values(head, "set-cookie").filter_map(|each| each.split_at_first(b'='));
    cookies
        .filter(|(its_name, _)| its_name.trimmed() == name.as_bytes())
        .map(|(_, rest)| parse(rest))
}

fn parse(text: &[u8]) -> SetCookie<'_> {
    let attribute = |name| {
        let pairs = text.parts(b';').skip(1).map(|x| x.split_at_first(b'=').unwrap_or((x, b"")));
        pairs.filter(|(its, _)| its.trimmed().is(name)).map(|(_, x)| x.trimmed()).last()
    };
    let is_expired = match attribute("max-age") {
        // Max-Age overrules Expires.
        Some([b'-', digits @ ..]) if digits.is_number() => true,
        Some(digits) if digits.is_number() => digits.iter().all(|digit| *digit == b'0'),
        _ => attribute("expires").and_then(date).is_some_and(|date| date <= UtcDateTime::now()),
    };
    let (value, domain) = (unquoted(text.before(b';')), attribute("domain").unwrap_or_default());
    SetCookie {
        value,
        domain: domain.strip_prefix(b".").unwrap_or(domain),
        path: attribute("path").filter(|path| path.starts_with(b"/")),
        deletes: is_expired || value.is_empty(),
    }
}

/// RFC 6265 5.1.1
fn date(text: &[u8]) -> Option<UtcDateTime> {
    /// The number that `word` begins with, if its length is in `digits`, and the rest of the word.
    fn number(word: &[u8], digits: std::ops::RangeInclusive<usize>) -> Option<(u16, &[u8])> {
        let (start, rest) = word.split_at(word.iter().take_while(|x| x.is_ascii_digit()).count());
        text::parse(start).filter(|_| digits.contains(&start.len())).map(|value| (value, rest))
    }
    fn clock(word: &[u8]) -> Option<[u8; 3]> {
        let (hour, rest) = number(word, 1..=2)?;
        let (minute, rest) = number(rest.strip_prefix(b":")?, 1..=2)?;
        Some([hour, minute, number(rest.strip_prefix(b":")?, 1..=2)?.0].map(|x| x as u8))
    }
    let (mut time, mut day, mut month, mut year) = (None, None, None, None);
    for word in
        text.split(|x| matches!(x, b'\t' | b' '..=b'/' | b';'..=b'@' | b'['..=b'`' | b'{'..=b'~'))
    {
        if let (None, found @ Some(_)) = (time, clock(word)) {
            time = found;
        } else if let (None, Some((found, _))) = (day, number(word, 1..=2)) {
            day = Some(found as u8);
        } else if let (None, Some(at)) =
            (month, MONTHS.iter().position(|x| word.after_word(x).is_some()))
        {
            month = Some(Month::January.nth_next(at as u8));
        } else if let (None, Some((found, _))) = (year, number(word, 2..=4)) {
            year = Some(i32::from(found));
        }
    }
    let year = match year? {
        short @ 0..70 => short + 2000,
        short @ 70..100 => short + 1900,
        ..=1600 => return None,
        year => year,
    };
    let [hour, minute, second] = time?;
    Some(
        Date::from_calendar_date(year, month?, day?)
            .ok()?
            .with_hms(hour, minute, second)
            .ok()?
            .as_utc(),
    )
}

/// Whether a cookie with this Path goes with the request (RFC 6265 5.1.4).
///
/// A proxy in front may have taken a prefix off the path that the client saw.
pub fn path_matches(cookie_path: &[u8], request: &Request) -> bool {
    let matches = |path: &[u8]| {
        let rest = path.strip_prefix(cookie_path);
        rest.is_some_and(|rest| cookie_path.ends_with(b"/") || matches!(rest, [] | [b'/', ..]))
    };
    let mut prefix = request.header("x-forwarded-prefix").unwrap_or_default();
    while let [start @ .., b'/'] = prefix {
        prefix = start;
    }
    matches(request.path()) || matches(&[prefix, request.path()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_read_in_each_form_that_servers_write() {
        for text in [
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 GMT",
            "Sun Nov  6 08:49:37 1994",
        ] {
            assert_eq!(date(text.as_bytes()).unwrap().unix_timestamp(), 784_111_777, "{text}");
        }
        assert_eq!(date(b"Sun, 31 Nov 1994 08:49:37 GMT"), None);
    }
}
