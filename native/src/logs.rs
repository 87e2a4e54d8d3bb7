//! One line per event on stderr, as text or JSON.
//!
//! A thread does the writing, so that a reader who stalls cannot stall traffic. Lines past the
//! queue's bound are dropped, and a later line says how many.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io::Write;
use std::net::IpAddr;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use rustix::fs::FileType;
use serde::Deserialize;

use crate::alarms::monotonic;
use crate::routing::clients::push_ip;
use crate::text::append;

const MOST_QUEUED: usize = 4 << 20;
const PIPE_BUF: usize = 4096;
/// A pause after each write, so that the next lines share a write.
const GATHER_FOR: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Deserialize, PartialEq, PartialOrd)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warning,
    Error,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Text,
    Json,
}

thread_local! {
    static SETTINGS: Cell<(Level, Format)> = const { Cell::new((Level::Info, Format::Text)) };
    static SECOND: RefCell<(u64, String)> = RefCell::default();
    static DROPPED: Cell<u64> = const { Cell::new(0) };
}

pub fn configure(level: Level, format: Format) {
    SETTINGS.set((level, format));
}

/// A line that is being made. It is logged when it is dropped.
pub struct Line {
    text: Vec<u8>,
    format: Format,
    is_wanted: bool,
}

pub fn log(level: Level, message: &str) -> Line {
    Line::new(level, message, level >= SETTINGS.get().0)
}

/// A line of the access log, which is written whatever the log level.
pub fn access(message: &str) -> Line {
    Line::new(Level::Info, message, true)
}

impl Line {
    fn new(level: Level, message: &str, is_wanted: bool) -> Self {
        let (format, mut text) = (SETTINGS.get().1, Vec::with_capacity(512));
        if format == Format::Json {
            let level = ["debug", "info", "warning", "error"][level as usize];
            text.extend_from_slice(br#"{"time": ""#);
            push_time(&mut text);
            append(&mut text, &[br#"", "level": ""#, level.as_bytes(), br#"", "message": "#]);
            push_quoted(&mut text, message.as_bytes());
        } else {
            let level = [" DEBUG   ", " INFO    ", " WARNING ", " ERROR   "][level as usize];
            push_time(&mut text);
            append(&mut text, &[level.as_bytes(), message.as_bytes()]);
        }
        Self { text, format, is_wanted }
    }

    #[inline(always)] // inlined so that copying a constant name needs no call
    fn name(&mut self, name: &str) -> &mut Vec<u8> {
        match self.format {
            Format::Json => append(&mut self.text, &[b", \"", name.as_bytes(), b"\": "]),
            Format::Text => append(&mut self.text, &[b" ", name.as_bytes(), b"="]),
        }
        &mut self.text
    }

    pub fn text(&mut self, name: &str, value: impl AsRef<[u8]>) -> &mut Self {
        let value = value.as_ref();
        let is_bare = |byte| is_plain(byte) & (byte != b' ') & (byte != b'=');
        if self.format == Format::Text && !value.is_empty() && all(value, is_bare) {
            self.name(name).extend_from_slice(value);
        } else {
            push_quoted(self.name(name), value);
        }
        self
    }

    pub fn ip(&mut self, name: &str, address: IpAddr) -> &mut Self {
        let quote = if self.format == Format::Json { &b"\""[..] } else { b"" };
        self.name(name).extend_from_slice(quote);
        push_ip(&mut self.text, address);
        self.text.extend_from_slice(quote);
        self
    }

    pub fn number(&mut self, name: &str, value: impl itoa::Integer) -> &mut Self {
        self.name(name).extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
        self
    }

    /// Adds a duration, to four decimal places. Trailing zeros are left out, but one place always
    /// stays.
    pub fn seconds(&mut self, name: &str, value: f64) -> &mut Self {
        let count = (value * 1e4 + 0.5) as u64;
        self.number(name, count / 10_000).text.push(b'.');
        let places = [1000, 100, 10, 1].map(|unit| b'0' + (count / unit % 10) as u8);
        let last = places.iter().rposition(|digit| *digit != b'0').unwrap_or(0);
        self.text.extend_from_slice(&places[..=last]);
        self
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if !self.is_wanted {
            return;
        }
        let mut queue = queue();
        if queue.lines.len() >= MOST_QUEUED {
            return DROPPED.set(DROPPED.get() + 1);
        }
        if DROPPED.get() > 0 {
            self.number("lines_dropped", DROPPED.take());
        }
        let end = if self.format == Format::Json { &b"}\n"[..] } else { b"\n" };
        append(&mut queue.lines, &[&self.text, end]);
        queue.has_writer = queue.has_writer || start_writer();
        if std::mem::take(&mut queue.writer_is_idle) {
            CHANGED.notify_all();
        }
    }
}

fn push_time(to: &mut Vec<u8>) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    SECOND.with_borrow_mut(|(second, text)| {
        if *second != now.as_secs() {
            let time = time::UtcDateTime::UNIX_EPOCH + now;
            let (date, (h, m, s)) = (time.date(), time.as_hms());
            (*second, *text) = (now.as_secs(), format!("{date}T{h:02}:{m:02}:{s:02}."));
        }
        let thousandths = [100, 10, 1].map(|unit| b'0' + (now.subsec_millis() / unit % 10) as u8);
        append(to, &[text.as_bytes(), &thousandths, b"Z"]);
    });
}

fn is_plain(byte: u8) -> bool {
    matches!(byte, b' '..=b'~') & (byte != b'"') & (byte != b'\\')
}

/// With no early return, the compiler tests many bytes at once.
fn all(text: &[u8], test: impl Fn(u8) -> bool) -> bool {
    text.iter().fold(true, |so_far, byte| so_far & test(*byte))
}

/// A JSON string in ASCII. A byte that is not UTF-8 becomes a lone surrogate, as it does in Python.
fn push_quoted(to: &mut Vec<u8>, value: &[u8]) {
    if all(value, is_plain) {
        return append(to, &[b"\"", value, b"\""]);
    }
    to.push(b'"');
    for chunk in value.utf8_chunks() {
        let invalid = chunk.invalid().iter().map(|byte| 0xdc00 | u16::from(*byte));
        for unit in chunk.valid().encode_utf16().chain(invalid) {
            match u8::try_from(unit) {
                Ok(byte) if is_plain(byte) => to.push(byte),
                Ok(byte @ (b'"' | b'\\' | b'\t' | b'\n' | b'\r')) => to.extend(byte.escape_ascii()),
                _ => to.extend_from_slice(format!("\\u{unit:04x}").as_bytes()),
            }
        }
    }
    to.push(b'"');
}

/// Logs each message at most once a period, for events that others can cause at will.
pub struct Throttle {
    period: f64,
    /// For each message, when it may next be logged, and how often it has been left out.
    seen: RefCell<HashMap<String, (f64, u64)>>,
}

impl Throttle {
    pub fn new(period: f64) -> Self {
        Self { period, seen: RefCell::default() }
    }

    pub fn forget(&self) {
        self.seen.take();
    }

    pub fn log(&self, level: Level, message: &str, fields: impl FnOnce(&mut Line) -> &mut Line) {
        let (mut seen, now) = (self.seen.borrow_mut(), monotonic());
        if let Some((_, skipped)) = seen.get_mut(message).filter(|(quiet, _)| now < *quiet) {
            return *skipped += 1;
        }
        let mut line = log(level, message);
        fields(&mut line);
        if let Some((_, skipped @ 1..)) = seen.insert(message.into(), (now + self.period, 0)) {
            line.number("repeats_not_logged", skipped);
        }
    }
}

struct Queue {
    lines: Vec<u8>,
    has_writer: bool,
    /// The writer has written everything, and waits to be told of more.
    writer_is_idle: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { lines: Vec::new(), has_writer: false, writer_is_idle: true });
static CHANGED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the writing thread. This is put off until the first line, as a process with one thread
/// pays less for each system call.
fn start_writer() -> bool {
    let thread = std::thread::Builder::new().name("log".into()).stack_size(64 << 10);
    thread.spawn(write_for_ever).is_ok()
}

fn write_for_ever() {
    // A write to a regular file is atomic at any size, but a write to a pipe only up to PIPE_BUF.
    let is_file = rustix::fs::fstat(std::io::stderr())
        .is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_file());
    let (mut lines, most) = (Vec::new(), if is_file { usize::MAX } else { PIPE_BUF });
    loop {
        let mut queue = queue();
        while queue.lines.is_empty() {
            queue.writer_is_idle = true;
            CHANGED.notify_all();
            queue = CHANGED.wait(queue).unwrap_or_else(PoisonError::into_inner);
        }
        std::mem::swap(&mut lines, &mut queue.lines);
        drop(queue);
        write(&lines, most);
        lines.clear();
        std::thread::sleep(GATHER_FOR);
    }
}

/// Writes whole lines, and at most `most` bytes at a time, so that the lines of several processes
/// do not mix.
fn write(mut lines: &[u8], most: usize) {
    while !lines.is_empty() {
        let most = &lines[..lines.len().min(most)];
        let end = memchr::memrchr(b'\n', most).or_else(|| memchr::memchr(b'\n', lines));
        let (now, later) = lines.split_at(end.map_or(lines.len(), |at| at + 1));
        let _ = std::io::stderr().write_all(now);
        lines = later;
    }
}

/// Waits until the queued lines are written, for a second at most.
pub fn flush() {
    drop(CHANGED.wait_timeout_while(queue(), Duration::from_secs(1), |q| !q.writer_is_idle));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clients_text_stays_one_ascii_string() {
        let mut quoted = Vec::new();
        push_quoted(&mut quoted, b"a\"\\\n\x1b\xc3\xa9\xff\xf0\x9f\x98\x80");
        assert_eq!(quoted, br#""a\"\\\n\u001b\u00e9\udcff\ud83d\ude00""#);
    }

    #[test]
    fn seconds_have_up_to_four_places() {
        for (value, text) in
            [(0.0, "=0.0"), (1.25, "=1.25"), (0.00034, "=0.0003"), (9.99999, "=10.0")]
        {
            let mut line = Line::new(Level::Info, "m", false);
            assert!(line.seconds("s", value).text.ends_with(text.as_bytes()), "{value}");
        }
    }
}
