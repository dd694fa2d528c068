//! The old process's side of a move. One thread offers what the shards pause, and reports until the process exits.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::protocol::{self, Answer, Commit, Message};
use super::report::Reporter;
use crate::admin::scrape::Status;
use crate::service::pause::Offer;
use crate::service::pause::state::VERSION;
use crate::shard::Command;
use crate::sys::channel;

/// A paused connection waits for its own batch and the one before it, so this bounds the pause.
const MAX_PAUSED: usize = 64;
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// The old process's handle to the thread of its [`Mover`].
pub struct MoverHandle {
    status: Arc<Status>,
    /// This is disconnected when the thread ends.
    ended: Receiver<()>,
}

impl MoverHandle {
    /// `predecessors` are the channels to older processes, which the successor takes over. `on_stop` is called if the
    /// successor is told to stop.
    pub fn start(
        channel: UnixStream,
        predecessors: Vec<UnixStream>,
        status: Arc<Status>,
        on_stop: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        protocol::set_timeouts(&channel)?;
        let (sender, offers) = mpsc::channel();
        let mut mover = Mover {
            channel,
            status: status.clone(),
            reporter: Reporter::new(&status),
            moved: 0,
            has_warned: false,
            retry_at: None,
            longest_pause: Duration::ZERO,
            is_told_to_stop: false,
        };
        let (running, ended) = mpsc::channel();
        std::thread::Builder::new().name("moving".into()).spawn(move || {
            let _running = running;
            let result = mover.run(predecessors, &offers);
            stop_moving(&mover.status);
            drop(offers);
            mover.end(result, on_stop);
        })?;
        for shard in &status.shards {
            shard.tell(Command::Move(sender.clone(), MAX_PAUSED.div_ceil(status.shards.len())));
        }
        Ok(Self { status, ended })
    }

    /// Sends the last report. Call this once no connection is left.
    pub fn finish(self) {
        stop_moving(&self.status);
        // A shard that hangs would never let the thread end.
        let _ = self.ended.recv_timeout(protocol::TIMEOUT);
    }
}

fn stop_moving(status: &Status) {
    for shard in &status.shards {
        shard.tell(Command::StopMoving);
    }
}

/// Sends paused connections and reports to the successor.
struct Mover {
    channel: UnixStream,
    status: Arc<Status>,
    reporter: Reporter,
    moved: usize,
    has_warned: bool,
    /// This is when the connections that were refused are offered again.
    retry_at: Option<Instant>,
    longest_pause: Duration,
    is_told_to_stop: bool,
}

impl Mover {
    /// Returns once the shards have dropped their senders.
    fn run(&mut self, predecessors: Vec<UnixStream>, offers: &Receiver<Offer>) -> io::Result<()> {
        let mut next_report = self.report()?;
        for predecessor in predecessors {
            channel::send(&self.channel, &Message::Predecessor { version: VERSION }, &[predecessor.as_fd()])?;
        }
        loop {
            match offers.recv_timeout(next_report.saturating_duration_since(Instant::now())) {
                Ok(first) => self.move_batch(std::iter::once(first).chain(offers.try_iter()).collect())?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.report().map(drop),
            }
            if Instant::now() >= next_report {
                next_report = self.report()?;
            }
            if self.retry_at.take_if(|time| *time <= Instant::now()).is_some() {
                for shard in &self.status.shards {
                    shard.tell(Command::OfferAgain);
                }
            }
        }
    }

    fn end(self, result: io::Result<()>, on_stop: impl FnOnce()) {
        let pid = std::process::id();
        let moved = self.moved;
        match result.map_err(|error| error.kind()) {
            Ok(()) if moved == 0 => log::info!("process {pid} exits; it had no connection to move"),
            Ok(()) => log::info!(
                "process {pid} exits; connections moved: {moved}; the longest pause was {:.1?}",
                self.longest_pause
            ),
            Err(io::ErrorKind::WouldBlock) => {
                log::warn!("the new process does not answer, so what is still open drains in process {pid}");
            }
            Err(_) if self.is_told_to_stop || matches!(channel::receive(&self.channel), Ok((Answer::Stop, _))) => {
                on_stop()
            }
            Err(_) => log::warn!("the new process has ended, so what is still open drains in process {pid}"),
        }
    }

    /// Returns when the next report is due.
    fn report(&mut self) -> io::Result<Instant> {
        channel::send(&self.channel, &Message::Report(self.reporter.next(&self.status, true)), &[])?;
        Ok(Instant::now() + REPORT_INTERVAL)
    }

    /// An offer that is dropped before it has been given up goes back to its shard.
    fn move_batch(&mut self, batch: Vec<Offer>) -> io::Result<()> {
        channel::send(&self.channel, &Message::Batch(batch.len()), &[])?;
        for connection in batch.iter().filter_map(Offer::connection) {
            let descriptors: Vec<_> =
                std::iter::once(&connection.client).chain(&connection.others).map(AsFd::as_fd).collect();
            channel::send(&self.channel, &connection.state, &descriptors)?;
        }
        let answers = match channel::receive(&self.channel)?.0 {
            Answer::Takes(answers) if answers.len() == batch.len() => answers,
            answer => {
                self.is_told_to_stop = matches!(answer, Answer::Stop);
                return Err(io::ErrorKind::InvalidData.into());
            }
        };
        let offered = batch.len();
        let mut taken: Vec<_> =
            batch.into_iter().zip(answers).filter_map(|(offer, is_taken)| is_taken.then_some(offer)).collect();
        for offer in &mut taken {
            offer.give_up();
        }
        channel::send(&self.channel, &Commit::Commit, &[])?;
        if taken.len() < offered {
            self.retry_at.get_or_insert(Instant::now() + RETRY_INTERVAL);
            if !std::mem::replace(&mut self.has_warned, true) {
                log::warn!(
                    "some connections stay here for now: the new process has no room for them (see limits.connections), \
                     or is an earlier release"
                );
            }
        }
        self.moved += taken.len();
        for offer in taken {
            self.longest_pause = self.longest_pause.max(offer.since.elapsed());
            offer.confirm();
        }
        // Without this, what has moved would be counted in both processes until the next report.
        channel::send(&self.channel, &Message::Report(self.reporter.next(&self.status, false)), &[])
    }
}
