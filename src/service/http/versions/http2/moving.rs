//! Brings a connection to rest for a move to a new process, and saves it with its replies.
//!
//! A connection moves once each of its streams is a reply that can pause. New requests wait briefly for that, since a
//! busy connection would never get there. One that does not get there soon is told to leave, and may still move later.

use std::os::fd::OwnedFd;
use std::task::Context;
use std::time::{Duration, Instant};

use super::wire::Wire;
use crate::http::http2::{Core, StreamId};
use crate::runtime::deadline;
use crate::service::connection::TcpConnection;
use crate::service::http::paused::PausedRequest;
use crate::service::pause::MoveStatus;
use crate::service::pause::state::{Http2State, ReplyState};

const MAX_HOLD: Duration = Duration::from_secs(1);
/// A stream that has taken this long may last, so no request waits for it.
const BRIEF: Duration = Duration::from_millis(200);
const MAX_WAIT: Duration = Duration::from_secs(5);
/// Only a disk that hangs keeps a reply from pausing for this long.
const MAX_PAUSING: Duration = Duration::from_secs(1);

pub type PausedStreams = Vec<(StreamId, Box<PausedRequest>)>;

/// A connection at rest. It has a descriptor for each of its replies.
pub struct Saved {
    pub state: Http2State,
    pub descriptors: Vec<OwnedFd>,
}

impl Saved {
    pub(super) fn new(core: Core, replies: Vec<((StreamId, ReplyState), OwnedFd)>, is_leaving: bool) -> Box<Self> {
        let (replies, descriptors) = replies.into_iter().unzip();
        Box::new(Self { state: Http2State { core, replies, is_leaving }, descriptors })
    }

    pub(super) fn resume(self, connection: &TcpConnection) -> (Core, PausedStreams, bool) {
        let Http2State { core, replies, is_leaving } = self.state;
        (core, resume_replies(connection, replies.into_iter().zip(self.descriptors)), is_leaving)
    }
}

fn resume_replies(
    connection: &TcpConnection,
    saved: impl IntoIterator<Item = ((StreamId, ReplyState), OwnedFd)>,
) -> PausedStreams {
    let resume = |((id, state), descriptor)| (id, PausedRequest::resume(connection, state, descriptor));
    saved.into_iter().map(resume).collect()
}

/// If one cannot be saved, this gives them all back, and the connection stays.
pub async fn save_replies(
    connection: &TcpConnection,
    mut paused: PausedStreams,
) -> Result<Vec<((StreamId, ReplyState), OwnedFd)>, PausedStreams> {
    let mut saved = Vec::new();
    while let Some((id, request)) = paused.pop() {
        match request.save(None).await {
            Ok((state, descriptor)) => saved.push(((id, state), descriptor)),
            Err(request) => {
                connection.end_pause(MoveStatus::Staying);
                paused.push((id, request));
                paused.extend(resume_replies(connection, saved));
                return Err(paused);
            }
        }
    }
    Ok(saved)
}

/// How far a connection has come towards a move.
#[derive(Clone, Copy, Default)]
pub enum Pause {
    #[default]
    NotBegun,
    /// Some stream has been unable to pause since then.
    Waiting { since: Instant, holds_until: Instant },
    /// The connection has had its permit since then, and is not read.
    Pausing(Instant),
}

impl Pause {
    pub fn holds_requests(self) -> bool {
        matches!(self, Self::Waiting { holds_until, .. } if deadline::now() < holds_until)
    }

    pub fn wait_end(self) -> Option<Instant> {
        match self {
            Self::NotBegun => None,
            Self::Waiting { since, holds_until } => {
                [holds_until, since + MAX_WAIT].into_iter().find(|&end| end > deadline::now())
            }
            Self::Pausing(since) => Some(since + MAX_PAUSING),
        }
    }

    /// Takes the step that is due.
    pub fn advance(&mut self, context: &Context<'_>, wire: &mut Wire<'_>) {
        let (connection, now) = (wire.connection, deadline::now());
        let can_pause = || wire.streams.iter().all(|stream| stream.id == 0 || stream.can_pause);
        *self = match *self {
            Self::Pausing(since) if now < since + MAX_PAUSING => return,
            Self::Pausing(_) => {
                connection.end_pause(MoveStatus::Staying);
                Self::NotBegun
            }
            _ if !connection.is_to_move() => Self::NotBegun,
            _ if can_pause() && connection.must_pause(context, wire.stream) => Self::Pausing(now),
            _ if can_pause() => Self::NotBegun,
            Self::NotBegun | Self::Waiting { .. } => {
                let since = if let Self::Waiting { since, .. } = *self { since } else { now };
                let blockers = wire.streams.iter().filter(|stream| !stream.can_pause);
                let oldest = blockers.filter_map(|stream| wire.core.age_of(stream.id)).max().unwrap_or_default();
                wire.should_send_goaway |= now >= since + MAX_WAIT;
                Self::Waiting { since, holds_until: (now + BRIEF.saturating_sub(oldest)).min(since + MAX_HOLD) }
            }
        };
        wire.is_pausing = matches!(self, Self::Pausing(_));
    }
}
