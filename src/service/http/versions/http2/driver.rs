//! One turn of a connection: reading, running the streams, and deciding whether it ends or pauses.

use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use super::intake::StreamAdmission;
use super::moving::{Pause, PausedStreams};
use super::request::{StreamContext, StreamEnd};
use super::shutdown::Shutdown;
use super::wire::{StreamData, Wire};
use crate::http::decoded_head::BadHead;
use crate::http::http2::{ConnectionError, ErrorCode, Event, Intake, MAX_STREAMS, Reset, StreamId};
use crate::runtime::buffers::{self, MAX_BATCH, SMALL_BATCH};
use crate::runtime::deadline::{self, Interrupt};
use crate::runtime::ring;
use crate::service::connection::{Served, TcpConnection, client_failed};
use crate::service::http::session::Session;
use crate::service::http::versions::tasks::Slot;
use crate::service::http::versions::tasks::Tasks;
use crate::service::pause::MoveStatus;
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::Received;
use crate::util::boxed::boxed;

/// With this many bytes of frames waiting for the socket, a client is not read, since it could ask for more.
const MAX_UNSENT: usize = 32 << 10;

pub struct Driver<'a, 'w> {
    connection: &'a TcpConnection,
    shared: StreamContext<'a, 'w>,
    tasks: Tasks<'a, StreamEnd>,
    admission: StreamAdmission<'a>,
    shutdown: Shutdown,
    pause: Pause,
    paused: PausedStreams,
    idle_at: Instant,
    is_uploading: bool,
}

impl<'a, 'w> Driver<'a, 'w> {
    /// The connection's deadline must be the idle timeout.
    pub fn new(connection: &'a TcpConnection, session: &'a Session, wire: &'a RefCell<Wire<'w>>) -> Self {
        Self {
            connection,
            shared: StreamContext { connection, session, wire },
            tasks: Tasks::new(wire.borrow().task.clone()),
            admission: StreamAdmission::new(connection.shard.stream_budget.charge(connection.client.get().ip())),
            shutdown: Shutdown::default(),
            pause: Pause::default(),
            paused: Vec::new(),
            idle_at: deadline::now() + connection.deadline.time_left(),
            is_uploading: false,
        }
    }

    pub fn carry_on(&mut self, paused: PausedStreams) {
        for (id, request) in paused {
            let slot = self.tasks.free_slot();
            let future = Box::pin(self.shared.carry_on(slot, request));
            self.start(&mut self.shared.wire.borrow_mut(), slot, id, true, future);
        }
    }

    pub fn take_paused(&mut self) -> PausedStreams {
        self.pause = Pause::NotBegun;
        self.shared.wire.borrow_mut().is_pausing = false;
        std::mem::take(&mut self.paused)
    }

    pub fn poll(&mut self, context: &Context<'_>) -> Poll<Result<Served, Outcome>> {
        self.shared.wire.borrow_mut().begin_turn();
        let served = self.turn(context);
        let mut wire = self.shared.wire.borrow_mut();
        wire.end_turn();
        match wire.failure.take() {
            // A client that has closed its socket answers our last frames with a reset.
            Some(_) if matches!(served, Ok(Some(Served::Completed))) => Poll::Ready(Ok(Served::Completed)),
            Some(failure) => Poll::Ready(Err(client_failed(failure))),
            None => served.transpose().map_or(Poll::Pending, Poll::Ready),
        }
    }

    fn turn(&mut self, context: &Context<'_>) -> Result<Option<Served>, Outcome> {
        if self.connection.deadline.poll(context) == Poll::Ready(Interrupt::Stopped) {
            return Err(Reason::Shutdown.into());
        }
        let wire = self.shared.wire;
        if !self.read(context, &mut wire.borrow_mut())? {
            return Ok(Some(Served::Completed));
        }
        self.run_streams();
        if self.connection.is_to_move() || !matches!(self.pause, Pause::NotBegun) {
            self.prepare_move(context);
        }
        let wire = &mut *wire.borrow_mut();
        if wire.is_pausing && self.tasks.used().is_empty() {
            self.connection.deadline.set(self.idle_at.saturating_duration_since(deadline::now()));
            return Ok(Some(Served::Paused));
        }
        self.admission.update(&wire.core);
        if !wire.is_pausing && self.has_ended(wire)? {
            return Ok(Some(Served::Completed));
        }
        self.set_deadline(wire);
        // A backlog that this turn's write clears has to be looked at again, and one that stays is woken by the socket.
        if self.may_read(wire) {
            let _ = wire.stream.read_again::<()>(context);
        } else if wire.core.output.len() > MAX_UNSENT && !wire.is_blocked() {
            ring::defer(context.waker().clone());
        }
        Ok(None)
    }

    fn set_intake(&self, wire: &mut Wire<'_>) {
        // A client may open a stream in place of one that it has just reset, so that one's work must end first.
        let awaits_slot = wire.core.stream_count() >= MAX_STREAMS && !wire.due.is_empty();
        wire.core.intake =
            if awaits_slot || self.pause.holds_requests() { Intake::Hold } else { self.admission.intake() };
    }

    fn may_read(&self, wire: &mut Wire<'_>) -> bool {
        self.set_intake(wire);
        !wire.is_pausing && !wire.core.is_holding() && self.admission.may_read() && wire.core.output.len() <= MAX_UNSENT
    }

    /// Returns `false` once the client has closed its side.
    fn read(&mut self, context: &Context<'_>, wire: &mut Wire<'w>) -> Result<bool, Outcome> {
        self.connection.offload_if_due(wire.stream, Direction::In, 0);
        if !self.may_read(wire) || wire.stream.poll_readable(context).is_pending() {
            return Ok(true);
        }
        buffers::with_plaintext(|buffer| {
            let limit = if std::mem::take(&mut self.is_uploading) { MAX_BATCH } else { SMALL_BATCH };
            let count = match wire.stream.read(buffer, limit).map_err(client_failed)? {
                Received::Data(count) => count,
                Received::Nothing => return Ok(true),
                Received::End(_) => return Ok(false),
            };
            let mut input = &buffer[..count];
            let received = self.receive(wire, &mut input);
            self.connection.count(Direction::In, TransferMethod::UserSpace, count - input.len());
            wire.stream.unread(input);
            received.map(|()| true).map_err(|ConnectionError { code, cause }| {
                let is_flood = code == ErrorCode::ENHANCE_YOUR_CALM;
                Outcome::because(if is_flood { Reason::Flood } else { Reason::BadRequest }, cause)
            })
        })
    }

    fn receive(&mut self, wire: &mut Wire<'w>, input: &mut &[u8]) -> Result<(), ConnectionError> {
        while let Some(event) = wire.core.receive(input)? {
            self.on_event(wire, event);
            self.set_intake(wire);
        }
        Ok(())
    }

    fn on_event(&mut self, wire: &mut Wire<'w>, event: Event<'_>) {
        let mut wake = |id| wire.slot_of(id).inspect(|&slot| wire.due.insert(slot)).expect("an open stream has a slot");
        match event {
            Event::Request { stream, request, is_last } => {
                let slot = self.tasks.free_slot();
                let cause = if let Err(BadHead::Malformed(cause)) = request { Some(cause) } else { None };
                let future = boxed(|| self.shared.answer(slot, request));
                self.start(wire, slot, stream, is_last, future);
                if let Some(cause) = cause {
                    wire.fail_stream(slot, Outcome::because(Reason::BadRequest, cause));
                }
                self.admission.update(&wire.core);
            }
            Event::Refused => self.connection.log_outcome(Stage::Http, &Reason::StreamLimit.into()),
            Event::Data { stream, content, is_last } => {
                let slot = wake(stream);
                if self.admission.intake() == Intake::Refuse && !content.is_empty() {
                    wire.core.reset(stream, ErrorCode::ENHANCE_YOUR_CALM);
                    return wire.fail_stream(slot, Reason::StreamLimit.into());
                }
                self.is_uploading = true;
                wire.streams[slot].inbox.push(content, is_last);
            }
            Event::Trailers { stream, fields } => {
                let slot = wake(stream);
                wire.streams[slot].inbox.push_trailers(fields);
            }
            Event::Reset { stream, reset } => {
                let slot = wake(stream);
                let reason = if matches!(reset, Reset::ByPeer(_)) { Reason::ClientReset } else { Reason::BadRequest };
                wire.fail_stream(slot, Outcome::because(reason, reset));
            }
            Event::Window { stream } => _ = wake(stream),
            Event::Settings => wire.due = self.tasks.used(),
            Event::PingAck => self.shutdown.note_ping_ack(),
            Event::GoAway { .. } | Event::Response { .. } => {}
        }
    }

    fn start(
        &mut self,
        wire: &mut Wire<'_>,
        slot: Slot,
        id: StreamId,
        has_whole_request: bool,
        future: Pin<Box<dyn Future<Output = StreamEnd> + 'a>>,
    ) {
        if slot == wire.streams.len() {
            wire.streams.push(StreamData::default());
        }
        wire.streams[slot].id = id;
        wire.streams[slot].inbox.push(&[], has_whole_request);
        wire.due.insert(slot);
        self.tasks.insert(slot, future);
    }

    fn run_streams(&mut self) {
        let wire = self.shared.wire;
        let due = std::mem::take(&mut wire.borrow_mut().due);
        for slot in due.union(self.tasks.take_woken()) {
            self.run_stream(slot);
        }
        let mut round = wire.borrow().turns.waiting();
        loop {
            let Some(slot) = wire.borrow_mut().next_turn(&mut round) else { break };
            self.run_stream(slot);
            wire.borrow_mut().turns.end_turn();
        }
    }

    fn run_stream(&mut self, slot: Slot) {
        let Some(end) = self.tasks.poll(slot) else { return };
        let wire = &mut *self.shared.wire.borrow_mut();
        let id = std::mem::take(&mut wire.streams[slot]).id;
        wire.turns.forget(slot);
        match end {
            StreamEnd::Whole => wire.core.close(id, ErrorCode::NO_ERROR),
            // A reply that was cut off must not look whole.
            StreamEnd::Failed => wire.core.close(id, ErrorCode::INTERNAL_ERROR),
            StreamEnd::Paused(request) => self.paused.push((id, request)),
        }
        self.admission.note_stream_end();
        self.idle_at = deadline::now() + self.connection.idle_timeout();
        if self.tasks.used().is_empty() {
            wire.streams = Vec::new();
            wire.core.shrink();
        }
    }

    fn prepare_move(&mut self, context: &Context<'_>) {
        let wire = self.shared.wire;
        if self.shared.session.has_connection_login() && !wire.borrow().is_pausing {
            // The login belongs to a backend connection that cannot follow, so the client must start afresh.
            self.connection.end_pause(MoveStatus::Staying);
        }
        let was_pausing = wire.borrow().is_pausing;
        self.pause.advance(context, &mut wire.borrow_mut());
        if wire.borrow().is_pausing != was_pausing {
            // Each reply now pauses, or carries on after a pause that has been given up.
            let paused = std::mem::take(&mut self.paused);
            self.carry_on(paused);
            wire.borrow_mut().due = self.tasks.used();
            self.run_streams();
        }
    }

    fn has_ended(&mut self, wire: &mut Wire<'_>) -> Result<bool, Outcome> {
        let timeouts = &self.connection.settings.timeouts;
        if wire.core.time_in_head().is_some_and(|time| time >= timeouts.request) {
            wire.core.go_away(ErrorCode::NO_ERROR);
            return Err(Reason::RequestTimeout.into());
        }
        let is_idle = self.tasks.used().is_empty();
        wire.should_send_goaway |= self.connection.must_close() || (is_idle && self.idle_at <= deadline::now());
        wire.should_send_goaway |= is_idle && wire.core.is_peer_leaving();
        Ok(wire.should_send_goaway && self.shutdown.advance(wire))
    }

    fn set_deadline(&self, wire: &Wire<'_>) {
        let (now, timeouts) = (deadline::now(), &self.connection.settings.timeouts);
        let waits = [
            (self.tasks.used().is_empty() && !wire.should_send_goaway).then_some(self.idle_at),
            wire.core.time_in_head().map(|time| now + timeouts.request.saturating_sub(time)),
            self.admission.wait_end(),
            self.shutdown.wait_end(),
            self.pause.wait_end(),
        ];
        let next = waits.into_iter().flatten().min();
        self.connection.deadline.set(next.map_or(timeouts.idle, |next| next.saturating_duration_since(now)));
    }

    /// Has the streams that are left fail as their connection has, and returns whether there are any.
    pub fn fail_streams(&mut self, ending: &Result<(), Outcome>) -> bool {
        let paused = self.take_paused();
        self.carry_on(paused);
        let reason = ending.as_ref().err().map(|outcome| outcome.reason).filter(|&reason| reason == Reason::Shutdown);
        let mut wire = self.shared.wire.borrow_mut();
        for slot in self.tasks.used() {
            wire.fail_stream(slot, reason.unwrap_or(Reason::ClientReset).into());
        }
        !self.tasks.used().is_empty()
    }

    pub fn poll_streams_ended(&mut self) -> Poll<()> {
        self.run_streams();
        if self.tasks.used().is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }
}
