//! The state that a connection's task and its requests share.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;
use std::task::Waker;

use crate::http::http2::{Core, ErrorCode, Event, ReceiveBuffer, Reset, StreamId};
use crate::http::{BodyLength, Request, Response};

/// More requests get a further connection, so that one lost packet does not hold up too many.
const MAX_CALLS: usize = 128;
/// Further interim replies are dropped while this many wait for a client.
const MAX_WAITING_HEADS: usize = 4;

pub struct Link(pub(super) RefCell<LinkState>);

pub(super) struct LinkState {
    pub core: Core,
    /// These are sorted by id.
    pub calls: Vec<CallState>,
    pub task: Option<Waker>,
    /// Whether it takes no new request.
    pub is_retired: bool,
    /// How often the backend has sent something.
    pub reads: u64,
    pub cancelled: u32,
}

#[derive(Default)]
pub(super) struct CallState {
    pub id: StreamId,
    pub heads: VecDeque<Response>,
    pub inbox: ReceiveBuffer,
    pub failure: Option<CallFailure>,
    pub waker: Option<Waker>,
    /// Whether it waits for the connection's window or its socket.
    pub awaits_room: bool,
    /// Whether it is still sending a [`RequestBody::Upload`].
    pub is_uploading: bool,
}

/// What a request's body asks of its connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RequestBody {
    None,
    /// This is a small body, or the messages of a gRPC call.
    Small,
    Upload,
}

impl RequestBody {
    pub fn of(request: &Request) -> Self {
        match request.length {
            length if length.is_empty() => Self::None,
            BodyLength::Known(..=16_384) => Self::Small,
            _ if request.is_grpc() => Self::Small,
            _ => Self::Upload,
        }
    }
}

#[derive(Clone, Debug)]
pub enum CallFailure {
    /// The backend has served earlier requests on this connection, and has left before acting on this one.
    GoneAway,
    /// The backend has not acted on the request.
    Refused,
    Reset(ErrorCode),
    Malformed(&'static str),
    /// The connection has ended in this way.
    Broken(Rc<str>),
}

impl fmt::Display for CallFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GoneAway => f.write_str("it sent GOAWAY instead of a reply"),
            Self::Refused => f.write_str("it refused the stream"),
            Self::Reset(code) => Reset::ByPeer(*code).fmt(f),
            Self::Malformed(cause) => f.write_str(cause),
            Self::Broken(cause) => f.write_str(cause),
        }
    }
}

impl Link {
    pub(super) fn new(core: Core, is_retired: bool) -> Rc<Self> {
        Rc::new(Self(LinkState { core, calls: Vec::new(), task: None, is_retired, reads: 0, cancelled: 0 }.into()))
    }

    /// Some backends let one upload that they do not read use up the connection's window, so a body avoids that.
    /// h2o reads only one upload at a time on a connection, so two never share one.
    pub(super) fn has_room(&self, body: RequestBody) -> bool {
        let link = self.0.borrow();
        let is_behind_upload = body == RequestBody::Upload && link.calls.iter().any(|call| call.is_uploading);
        let has_window = body == RequestBody::None || (link.core.connection_window() > 0 && !is_behind_upload);
        !link.is_retired && link.calls.len() < MAX_CALLS && link.core.has_room_for_stream() && has_window
    }

    pub fn takes_head(&self, request: &Request) -> bool {
        self.0.borrow().core.takes_head(request)
    }
}

impl LinkState {
    pub fn call(&mut self, id: StreamId) -> &mut CallState {
        let index = self.calls.binary_search_by_key(&id, |call| call.id);
        &mut self.calls[index.expect("an open stream has a call")]
    }

    pub fn wake_task(&mut self) {
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    pub fn on_event(&mut self, event: Event<'_>) {
        match event {
            Event::Response { stream, response, is_last } => {
                let call = self.call(stream).woken();
                if call.heads.len() < MAX_WAITING_HEADS || !response.status.is_informational() {
                    call.heads.push_back(response);
                }
                call.inbox.push(&[], is_last);
            }
            Event::Data { stream, content, is_last } => self.call(stream).woken().inbox.push(content, is_last),
            Event::Trailers { stream, fields } => self.call(stream).woken().inbox.push_trailers(fields),
            Event::Reset { stream, reset } => {
                self.is_retired |= reset == Reset::ByPeer(ErrorCode::REFUSED_STREAM);
                self.call(stream).fail(match reset {
                    Reset::ByPeer(ErrorCode::REFUSED_STREAM) => CallFailure::Refused,
                    Reset::ByPeer(code) => CallFailure::Reset(code),
                    Reset::Provoked(cause) => CallFailure::Malformed(cause),
                });
            }
            Event::Window { stream } => self.call(stream).wake(),
            Event::Settings => self.calls.iter_mut().for_each(CallState::wake),
            Event::GoAway { last, .. } => {
                let failure = if last == 0 { CallFailure::Refused } else { CallFailure::GoneAway };
                self.calls.iter_mut().filter(|call| call.id > last).for_each(|call| call.fail(failure.clone()));
            }
            Event::Request { .. } | Event::Refused | Event::PingAck => {}
        }
    }
}

impl CallState {
    pub fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// The request runs only after the task's turn, so it can be woken before it is changed.
    pub fn woken(&mut self) -> &mut Self {
        self.wake();
        self
    }

    pub fn fail(&mut self, failure: CallFailure) {
        self.woken().failure.get_or_insert(failure);
    }
}
