//! Writes the main log to standard error or a file, and to syslog. Messages may quote clients or key URIs, so control
//! characters are escaped and PINs removed.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use arc_swap::ArcSwapOption;
use log::{Level, LevelFilter, Metadata, Record};

use super::queue::Queue;
use super::whole_lines::WholeLines;
use crate::config::pkcs11::without_pins;
use crate::config::{Facility, LogLevel};

const SYSLOG_SOCKET: &str = "/dev/log";

static QUEUE: OnceLock<Queue<Line>> = OnceLock::new();
static FILE: ArcSwapOption<File> = ArcSwapOption::const_empty();
static WRITER: Mutex<WholeLines> = Mutex::new(WholeLines::new());
static SYSLOG: ArcSwapOption<Syslog> = ArcSwapOption::const_empty();

/// Installs the logger. At first each line is written at once, by the thread that logs it.
pub fn init() {
    let _ = log::set_logger(&Logger);
    log::set_max_level(LevelFilter::Info);
}

/// Starts a thread that writes the lines from now on, so that no shard waits for them.
pub fn start_writer() -> io::Result<()> {
    let queue = Queue::start("main", |lines: &[Line]| lines.iter().map(Line::write).sum())?;
    let _ = QUEUE.set(queue);
    Ok(())
}

pub fn set_level(level: LogLevel) {
    log::set_max_level(match level {
        LogLevel::Off => LevelFilter::Off,
        LogLevel::Error => LevelFilter::Error,
        LogLevel::Warn => LevelFilter::Warn,
        LogLevel::Info => LevelFilter::Info,
        LogLevel::Debug => LevelFilter::Debug,
    });
}

/// `None` means standard error.
pub fn set_file(file: Option<Arc<File>>) {
    FILE.store(file);
}

pub fn set_syslog(facility: Option<Facility>) {
    // A socket that is kept goes on working after a chroot has hidden its path.
    let socket = facility.and_then(|_| match &*SYSLOG.load() {
        Some(current) => current.socket.try_clone().ok(),
        None => UnixDatagram::unbound().ok().inspect(|socket| {
            let _ = socket.set_write_timeout(Some(Duration::from_secs(1)));
            if let Err(error) = socket.connect(SYSLOG_SOCKET) {
                log::warn!("cannot reach syslog at {SYSLOG_SOCKET}: {error}; is a syslog daemon running?");
            }
        }),
    });
    SYSLOG.store(socket.zip(facility).map(|(socket, facility)| Arc::new(Syslog { socket, facility })));
}

#[derive(Debug)]
pub struct LogFileError {
    pub path: PathBuf,
    pub cause: io::Error,
}

impl fmt::Display for LogFileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.display();
        let cause = &self.cause;
        write!(f, "cannot open the log file {path}: {cause}; its folder must exist and be writable")
    }
}

impl std::error::Error for LogFileError {}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // Other crates' lines are not written for operators, and a token library's could hold a PIN.
        metadata.target().starts_with("ringbolt")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = Line {
            time: SystemTime::now(),
            level: record.level(),
            text: one_line(&without_pins(&record.args().to_string())),
        };
        match QUEUE.get() {
            Some(queue) => queue.push(line),
            None => _ = line.write(),
        }
    }

    fn flush(&self) {
        if let Some(queue) = QUEUE.get() {
            queue.flush();
        }
    }
}

/// Escapes control characters, so that quoted text cannot start another line or control a terminal.
fn one_line(message: &str) -> String {
    let mut text = String::with_capacity(message.len());
    for character in message.chars() {
        if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') {
            let _ = write!(text, "{}", character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

struct Line {
    time: SystemTime,
    level: Level,
    text: String,
}

impl Line {
    /// Returns how many lines were lost.
    fn write(&self) -> usize {
        if let Some(syslog) = &*SYSLOG.load() {
            syslog.send(self);
        }
        let line = format!("{} {:<5} {}\n", humantime::format_rfc3339_millis(self.time), self.level, self.text);
        let mut writer = WRITER.lock().unwrap_or_else(PoisonError::into_inner);
        match &*FILE.load() {
            Some(file) => writer.append(file.as_fd(), line.as_bytes()),
            None => writer.append(io::stderr().as_fd(), line.as_bytes()),
        }
    }
}

struct Syslog {
    socket: UnixDatagram,
    facility: Facility,
}

impl Syslog {
    fn send(&self, line: &Line) {
        let severity = match line.level {
            Level::Error => 3,
            Level::Warn => 4,
            Level::Info => 6,
            Level::Debug | Level::Trace => 7,
        };
        let message = format!("<{}>ringbolt[{}]: {}", self.facility.code * 8 + severity, std::process::id(), line.text);
        // The daemon may have been restarted.
        if self.socket.send(message.as_bytes()).is_err() && self.socket.connect(SYSLOG_SOCKET).is_ok() {
            let _ = self.socket.send(message.as_bytes());
        }
    }
}

/// Lets a few lines of one kind through in each window, and counts the rest.
#[derive(Default)]
pub struct Throttle {
    window_end: Option<Instant>,
    passed: u32,
    held_back: u64,
}

impl Throttle {
    const WINDOW: Duration = Duration::from_secs(10);
    const LINES: u32 = 5;

    /// If the line may be logged, gives the text to append to it.
    pub fn admit(&mut self, now: Instant) -> Option<String> {
        if self.window_end.is_none_or(|end| now >= end) {
            (self.window_end, self.passed) = (Some(now + Self::WINDOW), 0);
        }
        if self.passed == Self::LINES {
            self.held_back += 1;
            return None;
        }
        self.passed += 1;
        Some(match std::mem::take(&mut self.held_back) {
            0 => String::new(),
            count => format!(" ({count} more like this were not logged)"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_on_its_line() {
        assert_eq!(one_line("a\nb\r\x1b[2Jé"), "a\\nb\\r\\u{1b}[2Jé");
    }

    #[test]
    fn a_flood_is_counted_instead_of_logged() {
        let mut throttle = Throttle::default();
        let start = Instant::now();
        assert_eq!((0..100).filter_map(|_| throttle.admit(start)).count(), 5);
        assert_eq!(throttle.admit(start + Throttle::WINDOW).unwrap(), " (95 more like this were not logged)");
    }
}
