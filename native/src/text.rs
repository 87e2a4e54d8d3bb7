//! Byte strings. What a client or a backend sends need not be UTF-8, and is never decoded.

pub trait Text {
    /// Without the spaces and tabs at its ends.
    fn trimmed(&self) -> &[u8];
    fn trimmed_start(&self) -> &[u8];
    /// What stands before and after the first `mark`.
    fn split_at_first(&self, mark: u8) -> Option<(&[u8], &[u8])>;
    /// What stands before the first `mark`, or all of it.
    fn before(&self, mark: u8) -> &[u8];
    fn parts(&self, mark: u8) -> impl DoubleEndedIterator<Item = &[u8]> + Clone;
    /// Whether the text is this word, in any letter case.
    fn is(&self, word: &str) -> bool;
    /// The rest of the text, if it begins with this word in any letter case.
    fn after_word(&self, word: &str) -> Option<&[u8]>;
    fn includes(&self, word: &str) -> bool;
    fn is_number(&self) -> bool;
    /// Without one `mark` at its end.
    fn without_final(&self, mark: u8) -> &[u8];
}

impl Text for [u8] {
    fn trimmed(&self) -> &[u8] {
        let mut rest = self;
        while let [b' ' | b'\t', inner @ ..] | [inner @ .., b' ' | b'\t'] = rest {
            rest = inner;
        }
        rest
    }

    fn trimmed_start(&self) -> &[u8] {
        &self[self.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count()..]
    }

    fn split_at_first(&self, mark: u8) -> Option<(&[u8], &[u8])> {
        memchr::memchr(mark, self).map(|at| (&self[..at], &self[at + 1..]))
    }

    fn before(&self, mark: u8) -> &[u8] {
        self.split_at_first(mark).map_or(self, |(first, _)| first)
    }

    fn parts(&self, mark: u8) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        self.split(move |byte| *byte == mark)
    }

    fn is(&self, word: &str) -> bool {
        self.eq_ignore_ascii_case(word.as_bytes())
    }

    fn after_word(&self, word: &str) -> Option<&[u8]> {
        self.split_at_checked(word.len()).filter(|(start, _)| start.is(word)).map(|(_, rest)| rest)
    }

    fn includes(&self, word: &str) -> bool {
        memchr::memmem::find(self, word.as_bytes()).is_some()
    }

    fn is_number(&self) -> bool {
        !self.is_empty() && self.iter().all(u8::is_ascii_digit)
    }

    fn without_final(&self, mark: u8) -> &[u8] {
        self.strip_suffix(&[mark]).unwrap_or(self)
    }
}

#[inline(always)] // inlined so that copying a short constant needs no call
pub fn append(to: &mut Vec<u8>, pieces: &[&[u8]]) {
    for piece in pieces {
        to.extend_from_slice(piece);
    }
}

pub fn parse<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}
