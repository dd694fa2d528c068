//! The timers of one proxied request. They share the request's deadline, which is set to the earliest.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::runtime::deadline::{self, Deadline, Interrupt};
use crate::telemetry::outcome::Reason;

/// Of two that are due at once, the earlier in this list fires first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timer {
    /// The client waits for a 100, and the backend says nothing.
    Continue,
    /// The client has closed its sending side, and nothing has moved since.
    HalfClose,
    /// The client has paused in its upload.
    Upload,
    /// The backend neither takes the upload nor begins its reply.
    Response,
    /// The reply has begun, and the client may have stopped taking it.
    Idle,
}

const ALL: [Timer; 5] = [Timer::Continue, Timer::HalfClose, Timer::Upload, Timer::Response, Timer::Idle];

pub struct Timers<'a> {
    deadline: &'a Deadline,
    due: [Option<Instant>; ALL.len()],
    /// Whether `due` has changed since the deadline was set.
    is_stale: bool,
}

impl<'a> Timers<'a> {
    pub fn new(deadline: &'a Deadline) -> Self {
        Self { deadline, due: Default::default(), is_stale: true }
    }

    /// Starts the timer anew, even if it is running.
    pub fn start(&mut self, timer: Timer, wait: Duration) {
        self.due[timer as usize] = Some(deadline::now() + wait);
        self.is_stale = true;
    }

    pub fn stop(&mut self, timer: Timer) {
        self.is_stale |= self.due[timer as usize].take().is_some();
    }

    pub fn is_running(&self, timer: Timer) -> bool {
        self.due[timer as usize].is_some()
    }

    /// Stops and returns a timer that is due. It fails if the process is about to exit.
    pub fn take_due(&mut self, context: &Context<'_>) -> Result<Option<Timer>, Reason> {
        match self.deadline.poll(context) {
            Poll::Pending => Ok(None),
            Poll::Ready(Interrupt::Stopped) => Err(Reason::Shutdown),
            Poll::Ready(_) => {
                self.is_stale = true;
                Ok(ALL
                    .into_iter()
                    .find(|&timer| self.due[timer as usize].take_if(|due| *due <= deadline::now()).is_some()))
            }
        }
    }

    /// Sets the deadline. Call this before the task waits.
    pub fn arm(&mut self) {
        if std::mem::take(&mut self.is_stale)
            && let Some(earliest) = self.due.iter().flatten().min()
        {
            self.deadline.set(earliest.saturating_duration_since(deadline::now()));
        }
    }
}
