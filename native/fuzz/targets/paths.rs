//! No other spelling of a path, and no ending added to it, hides a segment from a route's `allow`.

#![no_main]

use libfuzzer_sys::fuzz_target;
use stickylb_native::routing::readings::{Reading, read};
use stickylb_native::routing::sources;

fuzz_target!(|data: &[u8]| {
    let path = [b"/", data].concat();
    check_keys(&path);
    let reading = read(&path);
    let Some(segments) = &reading.segments else { return assert!(!reading.in_order) };
    for segment in segments {
        assert!(!segment.is_empty() && !segment.ends_with(['.', ' ']));
        assert!(!segment.contains(|x: char| x.is_ascii_uppercase() || "/\\;?#\0".contains(x)));
    }

    // One more encoding may be one too many, and then it counts as every path.
    let Reading { segments: encoded, .. } = read(&percent_encoded(&path));
    assert!(encoded.is_none() || encoded == reading.segments);
    assert_eq!(read(&path.to_ascii_uppercase()), reading);

    let (guarded, own) = (read(&[b"/admin", &path[..]].concat()), ["admin".to_string()]);
    assert_eq!(guarded.segments, Some([&own[..], segments].concat()));
});

/// A key is found again, however much of it is encoded.
fn check_keys(key: &[u8]) {
    let encoded = percent_encoded(key);
    let target = [b"/?a=1&key=", &encoded[..]].concat();
    assert_eq!(sources::parameter(&target, "key").as_deref(), Some(key));
    assert_eq!(sources::argument(&target, "key"), Some(&encoded[..]));
    let path = [b"/", &encoded[..], b"/more"].concat();
    assert_eq!(sources::key_in_path(&[Some(String::new()), None], &path).as_deref(), Some(key));
}

fn percent_encoded(text: &[u8]) -> Vec<u8> {
    let digit = |value: u8| b"0123456789abcdef"[usize::from(value)];
    text.iter().flat_map(|byte| [b'%', digit(byte >> 4), digit(byte & 15)]).collect()
}
