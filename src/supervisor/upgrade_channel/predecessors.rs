//! The new process's side of a move. A thread for each old process takes its connections and its reports.
//!
//! These threads start after privileges are dropped, since what they read comes from a process that has handled untrusted input.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Instant;

use arc_swap::ArcSwap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

use super::protocol::{self, Answer, Commit, Message};
use super::report::Leases;
use crate::admin::scrape::Status;
use crate::admission::Admission;
use crate::admission::Limits;
use crate::service::pause::state::{ConnectionState, Detached, VERSION};
use crate::shard::MovedConnection;
use crate::sys::channel;
use crate::upstream::endpoint::Lease;

/// A thread that waits for a message checks this often whether it must stop.
const STOP_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// The threads that receive from old processes.
pub struct MoveReceivers {
    status: Arc<Status>,
    admission: Arc<Admission>,
    /// These are the limits in force, which a reload replaces.
    pub limits: ArcSwap<Limits>,
    must_stop: AtomicBool,
    /// Each thread returns its channel if the old process is still there.
    threads: Mutex<Vec<JoinHandle<Option<UnixStream>>>>,
}

impl MoveReceivers {
    pub fn new(status: Arc<Status>, admission: Arc<Admission>, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            status,
            admission,
            limits: ArcSwap::from_pointee(limits),
            must_stop: false.into(),
            threads: Mutex::default(),
        })
    }

    /// A release that moves no connections closes the channel at once, and then the thread ends.
    pub fn listen_to(self: &Arc<Self>, channel: UnixStream) {
        let mut receiver = MoveReceiver { shared: self.clone(), channel, pid: None, leases: Leases::new() };
        let thread = std::thread::Builder::new().name("moving".into()).spawn(move || {
            let result = receiver.run();
            receiver.shared.status.has_counters.get_or_init(|| ());
            if let Some(pid) = receiver.pid {
                receiver.shared.status.old_processes().remove(pid);
            }
            result.ok().map(|()| receiver.channel)
        });
        match thread {
            Ok(thread) => self.threads.lock().unwrap_or_else(PoisonError::into_inner).push(thread),
            Err(error) => {
                self.status.has_counters.get_or_init(|| ());
                log::warn!("cannot start a thread, so an old process keeps its connections: {error}");
            }
        }
    }

    /// Takes no more connections, and tells the old processes that the server is stopping.
    pub fn stop_all(&self) {
        for channel in self.stop() {
            let _ = channel::send(&channel, &Answer::Stop, &[]);
        }
    }

    /// Takes no more connections. Returns the channels that are still open, each between two messages.
    pub fn stop(&self) -> Vec<UnixStream> {
        self.must_stop.store(true, Ordering::Relaxed);
        let next = || self.threads.lock().unwrap_or_else(PoisonError::into_inner).pop();
        std::iter::from_fn(next).filter_map(|thread| thread.join().ok()?).collect()
    }
}

/// Receives from one old process.
struct MoveReceiver {
    shared: Arc<MoveReceivers>,
    channel: UnixStream,
    pid: Option<u32>,
    leases: Leases,
}

impl MoveReceiver {
    /// Returns without an error if it was told to stop.
    fn run(&mut self) -> io::Result<()> {
        protocol::set_timeouts(&self.channel)?;
        let status = self.shared.status.clone();
        let started = Instant::now();
        while !self.shared.must_stop.load(Ordering::Relaxed) {
            if !self.has_message()? {
                // Scrapes wait for the first report, but not for ever.
                if started.elapsed() > protocol::TIMEOUT {
                    status.has_counters.get_or_init(|| ());
                }
                continue;
            }
            match channel::receive(&self.channel)? {
                (Message::Report(report), _) => {
                    if self.pid.replace(report.pid).is_none() {
                        self.grow_descriptor_table(report.descriptors());
                    }
                    report.apply(&status, &mut self.leases);
                    status.has_counters.get_or_init(|| ());
                }
                (Message::Batch(count), _) => self.take_batch(count)?,
                (Message::Predecessor { version }, descriptors) => {
                    for older in descriptors.into_iter().filter(|_| version == VERSION) {
                        self.shared.listen_to(older.into());
                    }
                }
            }
        }
        Ok(())
    }

    fn has_message(&self) -> Result<bool, Errno> {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.channel, PollFlags::IN)], Some(&STOP_CHECK)))
            .map(|ready| ready > 0)
    }

    /// Each time that the kernel doubles the table it waits for every CPU, which would lengthen a batch's pause.
    fn grow_descriptor_table(&self, count: u64) {
        let _ = rustix::io::fcntl_dupfd_cloexec(&self.channel, count.try_into().unwrap_or(0));
    }

    /// Without the commit, the connections are dropped untouched, since the old process may carry on with them.
    fn take_batch(&self, count: usize) -> io::Result<()> {
        let connections = (0..count).map(|_| self.receive_connection()).collect::<io::Result<Vec<_>>>()?;
        channel::send(&self.channel, &Answer::Takes(connections.iter().map(Option::is_some).collect()), &[])?;
        // The old process may have given the connections up already, so this waits for the commit until it is told to stop.
        while !self.shared.must_stop.load(Ordering::Relaxed) {
            if self.has_message()? {
                break;
            }
        }
        channel::receive::<Commit>(&self.channel)?;
        for connection in connections.into_iter().flatten() {
            let shards = &self.shared.status.shards;
            if let Some(shard) = shards.iter().min_by_key(|shard| shard.open_connections()) {
                shard.resume(connection);
            }
        }
        Ok(())
    }

    /// Returns `None` for a connection that must stay where it is.
    fn receive_connection(&self) -> io::Result<Option<MovedConnection>> {
        let (mut state, descriptors) = match channel::receive::<ConnectionState>(&self.channel) {
            Ok(received) => received,
            Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => return Ok(None),
            Err(error) => return Err(error),
        };
        let MoveReceivers { status, admission, limits, .. } = &*self.shared;
        let lease = |label: &str| status.registry.endpoint(label).as_ref().map(Lease::take);
        let backend = state.summary.backend.as_deref().and_then(lease);
        for reply in state.proxied_replies() {
            reply.lease = lease(&reply.backend);
        }
        let parts = Detached::new(state, descriptors).zip(admission.permit(&limits.load()));
        Ok(parts.map(|(detached, permit)| MovedConnection { detached: Box::new(detached), permit, backend }))
    }
}
