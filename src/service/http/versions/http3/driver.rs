//! One turn of a connection: taking QUIC's events, running the streams, deciding whether it ends, and sending.

use std::cell::RefCell;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use quinn_proto::{Dir, Event, StreamEvent, StreamId, WriteError};

use super::request::StreamContext;
use super::shutdown::{Activity, Shutdown};
use super::windows::Windows;
use super::wire::{Received, Wire};
use crate::http::decoded_head::REQUEST_LIMITS;
use crate::http::http3::{self, ErrorCode, PeerStreams, Reading};
use crate::runtime::deadline::{self, Interrupt};
use crate::service::connection::QuicClient;
use crate::service::http::session::Session;
use crate::service::http::versions::tasks::{Slots, Tasks};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::util::boxed::boxed;

/// A client's own idle timeout may be shorter than a request takes, so it is sent a PING this often meanwhile.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// A client that is asked to leave, and has acknowledged nothing of its last reply for this long, has gone.
const MAX_SILENCE: Duration = Duration::from_secs(7);

pub struct Driver<'a, 'w> {
    connection: &'a QuicClient,
    context: StreamContext<'a, 'w>,
    tasks: Tasks<'a, ()>,
    /// The stream of each slot.
    streams: Vec<StreamId>,
    due: Slots,
    ran_first: usize,
    next_stream: u64,
    peer: PeerStreams,
    control: Option<StreamId>,
    /// These bytes of our control stream wait for QUIC to take them.
    control_unsent: Vec<u8>,
    windows: Windows<'a>,
    shutdown: Shutdown,
    quiet_since: Option<Instant>,
    /// When a stream last ended, or a PING was last sent.
    last_activity: Instant,
}

impl<'a, 'w> Driver<'a, 'w> {
    pub fn new(connection: &'a QuicClient, session: &'a Session, wire: &'a RefCell<Wire<'w>>) -> Self {
        let charge = || connection.shard.stream_budget.charge(connection.client.get().ip());
        let mut control_unsent = Vec::new();
        http3::write_preface(REQUEST_LIMITS, &mut control_unsent);
        Self {
            connection,
            context: StreamContext { connection, session, wire },
            tasks: Tasks::new(wire.borrow().quic.task().clone()),
            streams: Vec::new(),
            due: Slots::default(),
            ran_first: 0,
            next_stream: 0,
            peer: PeerStreams::default(),
            control: None,
            control_unsent,
            windows: Windows::new(charge(), charge()),
            shutdown: Shutdown::default(),
            quiet_since: Some(deadline::now()),
            last_activity: deadline::now(),
        }
    }

    pub fn poll(&mut self, context: &Context<'_>) -> Poll<Result<(), Outcome>> {
        let turned = self.turn(context);
        let mut wire = self.context.wire.borrow_mut();
        if let Poll::Ready(ending) = &turned {
            let is_stopped = ending.as_ref().is_err_and(|outcome| outcome.reason == Reason::Shutdown);
            wire.ended = Some(if is_stopped { Reason::Shutdown } else { Reason::ClientReset });
            self.due = self.tasks.used();
            let error = wire
                .error
                .unwrap_or(if is_stopped { ErrorCode::REQUEST_CANCELLED } else { ErrorCode::NO_ERROR }.because(""));
            wire.quic.quinn.close(deadline::now(), error.code.0.into(), error.cause.into());
        }
        wire.quic.send(context);
        turned
    }

    fn turn(&mut self, context: &Context<'_>) -> Poll<Result<(), Outcome>> {
        if self.connection.deadline.poll(context) == Poll::Ready(Interrupt::Stopped) {
            return Poll::Ready(Err(Reason::Shutdown.into()));
        }
        let shared = self.context.wire;
        shared.borrow_mut().quic.receive();
        // GOAWAY must not wait for a download to leave it room.
        self.write_control(&mut shared.borrow_mut());
        self.take_events(&mut shared.borrow_mut())?;
        self.accept_requests(&mut shared.borrow_mut());
        self.run_streams();
        // A wider window, or a slot that has become free, lets streams go on that no datagram will wake.
        self.windows.update(&mut shared.borrow_mut());
        self.take_events(&mut shared.borrow_mut())?;
        self.accept_requests(&mut shared.borrow_mut());
        self.run_streams();

        let wire = &mut *shared.borrow_mut();
        let has_ended = self.advance_shutdown(wire);
        self.write_control(wire);
        if let Some(http3::Error { code, cause }) = wire.error {
            let reason = if code == ErrorCode::EXCESSIVE_LOAD { Reason::Flood } else { Reason::BadRequest };
            return Poll::Ready(Err(Outcome::because(reason, cause)));
        }
        if has_ended {
            return Poll::Ready(Ok(()));
        }
        self.set_deadline(wire);
        Poll::Pending
    }

    fn take_events(&mut self, wire: &mut Wire<'_>) -> Result<(), Outcome> {
        while let Some(event) = wire.quic.quinn.poll() {
            match event {
                Event::ConnectionLost { reason } => return Err(self.connection.outcome_of(&reason)),
                Event::Stream(StreamEvent::Opened { dir: Dir::Uni }) => {
                    while let Some(id) = wire.quic.quinn.streams().accept(Dir::Uni) {
                        self.read_peer_stream(wire, id);
                    }
                }
                Event::Stream(StreamEvent::Readable { id }) if id.dir() == Dir::Uni => self.read_peer_stream(wire, id),
                Event::Stream(StreamEvent::Stopped { id, .. }) if Some(id) == self.control => {
                    wire.error
                        .get_or_insert(ErrorCode::CLOSED_CRITICAL_STREAM.because("it stopped our control stream"));
                }
                Event::Stream(StreamEvent::Readable { id } | StreamEvent::Writable { id }) => _ = self.wake(id),
                // QUIC keeps what a stream has not had acknowledged until we answer with a reset.
                Event::Stream(StreamEvent::Stopped { id, error_code })
                    if !self.wake(id) && u64::from(id) < self.next_stream =>
                {
                    let _ = wire.quic.quinn.send_stream(id).reset(error_code);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns whether the stream has a future.
    fn wake(&mut self, id: StreamId) -> bool {
        let slot = self.tasks.used().find(|&slot| self.streams[slot] == id);
        slot.inspect(|&slot| self.due.insert(slot)).is_some()
    }

    fn read_peer_stream(&mut self, wire: &mut Wire<'_>, id: StreamId) {
        while wire.error.is_none() {
            let reading = match wire.read(id) {
                Received::Bytes(bytes) => self.peer.receive(id.into(), &bytes),
                Received::Nothing => return,
                Received::End | Received::Reset => return wire.error = self.peer.end(id.into()).err(),
            };
            match reading {
                Ok(Reading::Continue) => {}
                Ok(Reading::Stop) => return wire.stop_reading(id, ErrorCode::STREAM_CREATION_ERROR),
                Err(error) => wire.error = Some(error),
            }
        }
    }

    fn accept_requests(&mut self, wire: &mut Wire<'_>) {
        while self.tasks.has_room()
            && let Some(id) = wire.quic.quinn.streams().accept(Dir::Bi)
        {
            self.next_stream = u64::from(id) + 4;
            if self.shutdown.refuses_requests() {
                wire.stop_reading(id, ErrorCode::REQUEST_REJECTED);
                let _ = wire.quic.quinn.send_stream(id).reset(ErrorCode::REQUEST_REJECTED.0.into());
                continue;
            }
            let slot = self.tasks.free_slot();
            self.streams.resize(self.streams.len().max(slot + 1), id);
            self.streams[slot] = id;
            self.tasks.insert(slot, boxed(|| self.context.answer(id)));
            self.due.insert(slot);
            self.quiet_since = None;
        }
    }

    /// The stream that runs first may take all of QUIC's room, so the streams take turns at that.
    fn run_streams(&mut self) {
        let due = std::mem::take(&mut self.due).union(self.tasks.take_woken());
        let later = Slots(due.0 & (!1 << self.ran_first));
        let order = later.chain(Slots(due.0 & !later.0));
        self.ran_first = order.clone().next().unwrap_or(self.ran_first);
        for slot in order {
            if self.tasks.poll(slot).is_some() {
                self.last_activity = deadline::now();
            }
        }
    }

    /// Returns whether the connection may be closed.
    fn advance_shutdown(&mut self, wire: &mut Wire<'_>) -> bool {
        let (now, has_streams) = (deadline::now(), !self.tasks.used().is_empty());
        // The control stream is always open.
        let is_acknowledged = wire.quic.quinn.streams().send_streams() <= 1;
        let is_idle = !has_streams && now >= self.last_activity + self.connection.idle_timeout();
        if !has_streams && is_acknowledged {
            self.quiet_since.get_or_insert(now);
        }
        if has_streams && now >= self.last_activity + KEEP_ALIVE {
            self.last_activity = now;
            wire.quic.quinn.ping();
        }
        wire.should_send_goaway |= is_idle || self.connection.shard.is_draining.get() || wire.quic.is_retired();
        if wire.should_send_goaway && !has_streams && now >= self.silence_end(wire) {
            self.quiet_since.get_or_insert(wire.quic.last_heard);
        }
        let activity = Activity { next_stream: self.next_stream, quiet_since: self.quiet_since };
        wire.should_send_goaway && self.shutdown.advance(&activity, &mut self.control_unsent)
    }

    fn silence_end(&self, wire: &Wire<'_>) -> Instant {
        wire.quic.last_heard.max(self.last_activity) + MAX_SILENCE
    }

    fn write_control(&mut self, wire: &mut Wire<'_>) {
        if self.control_unsent.is_empty() {
            return;
        }
        let quinn = &mut wire.quic.quinn;
        self.control = self.control.or_else(|| quinn.streams().open(Dir::Uni));
        let Some(mut stream) = self.control.map(|id| quinn.send_stream(id)) else {
            wire.error.get_or_insert(ErrorCode::STREAM_CREATION_ERROR.because("it allows no control stream"));
            return;
        };
        let _ = stream.set_priority(1);
        match stream.write(&self.control_unsent) {
            Ok(count) => self.control_unsent = self.control_unsent.split_off(count),
            Err(WriteError::Blocked) => {}
            Err(_) => self.control_unsent.clear(),
        }
    }

    fn set_deadline(&self, wire: &Wire<'_>) {
        let own = match self.tasks.used().is_empty() {
            true if wire.should_send_goaway && self.quiet_since.is_some() => None,
            true if wire.should_send_goaway => Some(self.silence_end(wire)),
            true => Some(self.last_activity + self.connection.idle_timeout()),
            false => Some(self.last_activity + KEEP_ALIVE),
        };
        let next = own.into_iter().chain(self.shutdown.wait_end()).min();
        self.connection.deadline.set(next.map_or(KEEP_ALIVE, |next| next.saturating_duration_since(deadline::now())));
    }

    pub fn poll_streams_ended(&mut self) -> Poll<()> {
        self.run_streams();
        if self.tasks.used().is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }
}
