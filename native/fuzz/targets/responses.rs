//! A response's head reads the same wherever the reads end, and its clean form parses to itself.

#![no_main]

use libfuzzer_sys::fuzz_target;
use stickylb_native::http1::response::{Response, ResponseParser};
use stickylb_native::http1::syntax::{self, Length, Malformed};
use stickylb_native::ipc::snapshot::HeaderEdits;

/// Small, so that inputs reach it.
const LIMIT: usize = 512;

fuzz_target!(|data: &[u8]| {
    for to_head in [false, true] {
        let parser = ResponseParser { limit: LIMIT, edits: &HeaderEdits::default(), to_head };
        let whole = parser.parse(data, 0);
        let dripped =
            (1..=data.len()).find_map(|size| parser.parse(&data[..size], size - 1).transpose());
        assert_eq!(meaning(&dripped.transpose()), meaning(&whole));
        if let Ok(Some(response)) = whole {
            check_clean(&response, &ResponseParser { limit: 4 * LIMIT, ..parser });
        }
    }
});

/// A refusal's reason is left out, as a head with two faults is refused for the first to be seen.
fn meaning(
    parsed: &Result<Option<Response>, Malformed>,
) -> Result<Option<impl PartialEq + std::fmt::Debug>, ()> {
    let parsed = parsed.as_ref().map_err(drop)?.as_ref();
    Ok(parsed.map(|x| (x.status, &x.head, x.length, x.reusable, &x.upgrade, x.size)))
}

fn check_clean(response: &Response, parser: &ResponseParser) {
    let head = &response.head;
    assert!((100..=999).contains(&response.status));
    for line in head.split_inclusive(|byte| *byte == b'\n') {
        let text = line.strip_suffix(b"\r\n").expect("a line ends with a bare line feed");
        assert!(!text.is_empty() && !text.contains(&b'\r') && !text.contains(&0));
    }
    assert!(!syntax::fields(head).any(|(name, _)| syntax::is_hop_by_hop(name)));
    let lengths = syntax::values(head, "content-length").count();
    assert!(lengths <= usize::from(matches!(response.length, Length::Known(_))));

    let is_chunked = response.length == Length::Chunked;
    let ending = if is_chunked { "Transfer-Encoding: chunked\r\n\r\n" } else { "\r\n" };
    let again = parser.parse(&[head, ending.as_bytes()].concat(), 0).unwrap().unwrap();
    assert_eq!((again.status, &again.head, again.length), (response.status, head, response.length));
}
