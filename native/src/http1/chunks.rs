//! The chunked coding (RFC 9112 7.1). A body is taken apart, and sent on in chunks of our own.

use std::io::Write;

use super::syntax::{self, Length, Malformed, is_token};
use crate::text::{Text, append};

/// The work that one `read` may do. A chunk takes three steps. Without a bound, a sender of tiny
/// chunks would stall every other connection.
const STEPS_IN_A_TURN: usize = 1500;

/// The bytes that go before and after `size` bytes of data to frame them as a chunk. If there are
/// `trailers`, even empty ones, the framing also ends the body.
pub fn framing(size: usize, trailers: Option<&[u8]>) -> (Vec<u8>, Vec<u8>) {
    let (mut before, mut after) = (Vec::new(), Vec::new());
    if size > 0 {
        let _ = write!(before, "{size:x}\r\n");
        after.extend_from_slice(b"\r\n");
    }
    if let Some(trailers) = trailers {
        append(&mut after, &[b"0\r\n", trailers, b"\r\n"]);
    }
    (before, after)
}

/// Takes a body out of the bytes of a connection, whatever its framing.
pub enum BodyReader {
    Left(u64),
    UntilClose,
    Chunks(Box<ChunkReader>),
}

impl BodyReader {
    /// `limit` bounds the length of each chunk's size line, and of all the trailers together.
    /// `bare_lf` lets a line end with LF alone.
    pub fn new(length: Length, limit: usize, bare_lf: bool) -> Self {
        match length {
            Length::Known(size) => Self::Left(size),
            Length::UntilClose => Self::UntilClose,
            Length::Chunked => {
                Self::Chunks(ChunkReader { limit, bare_lf, ..Default::default() }.into())
            }
        }
    }

    /// Decodes the body at the start of `data` in place. Returns the size of the decoded bytes,
    /// which are now at the front, and how much of `data` was consumed. If some input is left and
    /// the body has not ended, the caller must yield to other tasks and then read the rest.
    pub fn read(&mut self, data: &mut [u8]) -> Result<(usize, usize), Malformed> {
        let size = match self {
            Self::Chunks(chunks) => return chunks.read(data),
            Self::UntilClose => data.len(),
            Self::Left(left) => take(left, data.len()),
        };
        Ok((size, size))
    }

    /// The trailer lines, which may be empty. None until the body has ended.
    pub fn trailers(&self) -> Option<&[u8]> {
        match self {
            Self::Left(0) => Some(b""),
            Self::Chunks(chunks) if chunks.expecting == Line::None => Some(&chunks.trailers),
            _ => None,
        }
    }
}

fn take(left: &mut u64, most: usize) -> usize {
    let size = (*left).min(most as u64);
    *left -= size;
    size as usize
}

#[derive(Default, PartialEq)]
enum Line {
    #[default]
    Size,
    DataEnd,
    Trailer,
    None,
}

#[derive(Default)]
pub struct ChunkReader {
    limit: usize,
    bare_lf: bool,
    expecting: Line,
    /// Bytes of the current chunk that have yet to come.
    left: u64,
    /// The start of a line whose end has yet to come.
    line: Vec<u8>,
    trailers: Vec<u8>,
}

impl ChunkReader {
    fn read(&mut self, data: &mut [u8]) -> Result<(usize, usize), Malformed> {
        let (mut size, mut at, mut steps) = (0, 0, 0);
        while at < data.len() && self.expecting != Line::None && steps < STEPS_IN_A_TURN {
            steps += 1;
            if self.left > 0 {
                let piece = take(&mut self.left, data.len() - at);
                data.copy_within(at..at + piece, size);
                (size, at) = (size + piece, at + piece);
                continue;
            }
            let end = memchr::memchr(b'\n', &data[at..]).map_or(data.len(), |lf| at + lf + 1);
            if self.line.len() + end - at > self.limit {
                return Err("a chunk's extensions or the trailers are too large".into());
            }
            self.line.extend_from_slice(&data[at..end]);
            at = end;
            if self.line.ends_with(b"\n") {
                self.take_line()?;
                self.line.clear();
            }
        }
        Ok((size, at))
    }

    fn take_line(&mut self) -> Result<(), Malformed> {
        if !(self.bare_lf || self.line.ends_with(b"\r\n")) {
            return Err("a chunk's line ends with a bare line feed".into());
        }
        let text = self.line.without_final(b'\n').without_final(b'\r');
        self.expecting = match self.expecting {
            Line::Size => {
                self.left = chunk_size(text).ok_or("a chunk's size is malformed")?;
                if self.left > 0 { Line::DataEnd } else { Line::Trailer }
            }
            Line::DataEnd if text.is_empty() => Line::Size,
            Line::DataEnd => return Err("a chunk is longer than its size".into()),
            _ if text.is_empty() => Line::None,
            _ => {
                self.limit -= self.line.len();
                take_trailer(text, &mut self.trailers)?;
                Line::Trailer
            }
        };
        Ok(())
    }
}

fn chunk_size(line: &[u8]) -> Option<u64> {
    let (digits, rest) = line.split_at(line.iter().take_while(|x| x.is_ascii_hexdigit()).count());
    if !rest.before(b';').trimmed().is_empty() || rest.contains(&b'\r') {
        return None;
    }
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok().filter(|size| *size < 1 << 60)
}

/// Drops a trailer that is merely sloppy, but refuses a line that could be the start of the next
/// message.
pub fn take_trailer(line: &[u8], trailers: &mut Vec<u8>) -> Result<(), Malformed> {
    let field = line.split_at_first(b':');
    let is_folded = matches!(line, [b' ' | b'\t', ..]);
    if line.contains(&b'\r') || !(is_folded || field.is_some_and(|x| is_token(x.0.trimmed()))) {
        return Err("a trailer is malformed".into());
    }
    if let Some((name, value)) = field
        && is_token(name)
        && !value.contains(&0)
        && !(syntax::is_hop_by_hop(name) || name.is("content-length") || name.is("host"))
    {
        syntax::push_field(trailers, name, value.trimmed());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_the_same_wherever_its_reads_end() {
        let sent = b"2;x\r\nab\r\n01 \r\nc\r\n0\r\nX: 1\r\nHost: h\r\n\r\nnext";
        for size in 1..=sent.len() {
            let (mut reader, mut body, mut rest) =
                (BodyReader::new(Length::Chunked, 100, false), Vec::new(), Vec::new());
            for piece in sent.to_vec().chunks_mut(size) {
                let (taken, used) = reader.read(piece).unwrap();
                body.extend_from_slice(&piece[..taken]);
                rest.extend_from_slice(&piece[used..]);
            }
            assert_eq!((&body[..], &rest[..]), (&b"abc"[..], &b"next"[..]));
            assert_eq!(reader.trailers().unwrap(), b"X: 1\r\n");
        }
    }
}
