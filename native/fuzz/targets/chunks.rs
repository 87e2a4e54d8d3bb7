//! A chunked body is the same wherever the reads end, and again once it is in chunks of our own.

#![no_main]

use libfuzzer_sys::fuzz_target;
use stickylb_native::http1::chunks::{self, BodyReader};
use stickylb_native::http1::syntax::Length;

/// Small, so that inputs reach it.
const LIMIT: usize = 256;

#[derive(Debug, Default, PartialEq)]
struct Body {
    content: Vec<u8>,
    trailers: Option<Vec<u8>>,
    /// What is left for the next message.
    rest: Vec<u8>,
}

fuzz_target!(|data: &[u8]| {
    let [strict, lenient] = [false, true].map(|bare_lf| {
        let whole = read(data, usize::MAX, LIMIT, bare_lf);
        for size in [1, 2, 7] {
            assert_eq!(read(data, size, LIMIT, bare_lf), whole);
        }
        whole
    });
    assert!(strict.is_none() || strict == lenient, "a client and a backend are read differently");

    if let Some(body @ Body { trailers: Some(trailers), .. }) = &lenient {
        let (before, after) = chunks::framing(body.content.len(), Some(trailers));
        let ours = [&before[..], &body.content, &after, &body.rest].concat();
        assert_eq!(read(&ours, usize::MAX, 4 * LIMIT, false), lenient);
    }
});

/// In reads of `size` bytes. None if it is refused.
fn read(data: &[u8], size: usize, limit: usize, bare_lf: bool) -> Option<Body> {
    let (mut reader, mut body) =
        (BodyReader::new(Length::Chunked, limit, bare_lf), Body::default());
    for piece in data.to_vec().chunks_mut(size) {
        let (taken, used) = reader.read(piece).ok()?;
        assert!(used == piece.len() || reader.trailers().is_some());
        body.content.extend_from_slice(&piece[..taken]);
        body.rest.extend_from_slice(&piece[used..]);
    }
    Some(Body { trailers: reader.trailers().map(Vec::from), ..body })
}
