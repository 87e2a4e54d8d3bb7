//! A request's head ends in one place wherever the reads end, and its clean form means the same.

#![no_main]

use libfuzzer_sys::fuzz_target;
use stickylb_native::http1::request::{self, Request, Version};
use stickylb_native::http1::syntax::{self, Length};

/// Small, so that inputs reach it.
const LIMIT: usize = 512;

fuzz_target!(|data: &[u8]| {
    let data = &data[syntax::leading_line_ends(data)..];
    let end = syntax::end_of_head(data, 0);
    let dripped = (1..=data.len()).find_map(|size| syntax::end_of_head(&data[..size], size - 1));
    assert_eq!(dripped, end);

    let head = &data[..end.unwrap_or(data.len())];
    let is_refused_early =
        (1..head.len().min(100)).any(|size| request::check_start(&head[..size]).is_err());
    let Some(Ok(parsed)) = end.map(|_| Request::parse(head.to_vec(), LIMIT)) else { return };
    assert!(!is_refused_early, "a sound head is refused if it comes slowly");
    assert!(parsed.target().starts_with(b"/") || parsed.target() == b"*");
    assert_eq!(parsed.named_host(), parsed.header("host"));
    check_framing(&parsed);
    if let Some((name, port)) = request::split_authority(parsed.host()) {
        assert!(parsed.host().starts_with(name) && parsed.host().ends_with(port));
        assert!(!parsed.host().iter().any(|byte| b"@/?#\\ ".contains(byte)));
    }

    let clean = written(&parsed);
    assert_eq!(syntax::end_of_head(&clean, 0), Some(clean.len()));
    let again = Request::parse(clean.clone(), 4 * LIMIT).expect("a clean head is refused");
    assert_eq!(written(&again), clean);
    assert_eq!((again.length, again.keep_alive), (parsed.length, parsed.keep_alive));
    assert_eq!(again.upgrade, parsed.upgrade);
});

/// The headers give the body one end, which any reader would find.
fn check_framing(request: &Request) {
    let lengths: Vec<_> = request.headers("content-length").collect();
    assert_eq!(request.has("transfer-encoding"), request.length == Length::Chunked);
    match (request.length, &lengths[..]) {
        (Length::Chunked | Length::Known(0), []) => {}
        (Length::Known(size), [stated]) => assert_eq!(*stated, size.to_string().as_bytes()),
        other => panic!("the framing is ambiguous: {other:?}"),
    }
}

fn written(request: &Request) -> Vec<u8> {
    let version = if request.version == Version::Http10 { b"HTTP/1.0" } else { b"HTTP/1.1" };
    let mut head = [request.method(), b" ", request.target(), b" ", version, b"\r\n"].concat();
    for (name, value) in request.fields() {
        assert!(syntax::is_token(name) && !value.iter().any(|byte| b"\0\r\n".contains(byte)));
        syntax::push_field(&mut head, name, value);
    }
    [&head[..], b"\r\n"].concat()
}
