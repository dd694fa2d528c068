//! A bounded queue of lines for a writer thread. When it is full, lines are dropped and counted, so a slow disk never
//! blocks the caller.

use std::io;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use metrics::Counter;

use super::catalog::LOG_LINES_DROPPED;

const MAX_QUEUED_LINES: usize = 16_384;

pub struct Queue<T> {
    sender: SyncSender<Item<T>>,
    dropped: Counter,
}

enum Item<T> {
    Line(T),
    Flush(SyncSender<()>),
}

impl<T: Send + 'static> Queue<T> {
    /// `write` is given the lines in batches, and returns how many of them it lost.
    pub fn start(log: &'static str, mut write: impl FnMut(&[T]) -> usize + Send + 'static) -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_LINES);
        let dropped = LOG_LINES_DROPPED.counter(&[("log", log)]);
        let lost = dropped.clone();
        std::thread::Builder::new().name(format!("{log}-log")).spawn(move || {
            while let Ok(first) = receiver.recv() {
                let mut lines = Vec::new();
                let mut flushes = Vec::new();
                for item in std::iter::once(first).chain(receiver.try_iter()).take(256) {
                    match item {
                        Item::Line(line) => lines.push(line),
                        Item::Flush(done) => flushes.push(done),
                    }
                }
                lost.increment(write(&lines) as u64);
                for done in flushes {
                    let _ = done.send(());
                }
            }
        })?;
        Ok(Self { sender, dropped })
    }

    pub fn push(&self, line: T) {
        if self.sender.try_send(Item::Line(line)).is_err() {
            self.dropped.increment(1);
        }
    }

    /// Waits a short while for the queued lines to be written.
    pub fn flush(&self) {
        let deadline = Instant::now() + Duration::from_secs(1);
        let (done, wait) = mpsc::sync_channel(1);
        while self.sender.try_send(Item::Flush(done.clone())).is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        let _ = wait.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}
