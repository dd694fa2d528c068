//! TLS sessions that have connections left. They outlive clients and runs, or every step of a ramp would start with
//! full handshakes.

use std::sync::{Arc, Mutex, PoisonError};

use rustls::ClientConfig;

use super::Resume;

#[derive(Clone, Default)]
pub struct Sessions(Arc<Mutex<Vec<Session>>>);

pub(super) struct Session {
    pub config: Arc<ClientConfig>,
    /// With the one that it was taken for.
    pub connections: u64,
}

impl Sessions {
    pub(super) fn take(&self, config: &ClientConfig, resume: Resume) -> Session {
        let earlier = self.0.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let mut session = earlier.unwrap_or_else(|| {
            let mut config = config.clone();
            config.resumption = resume.empty_store();
            Session { config: config.into(), connections: 0 }
        });
        session.connections += 1;
        session
    }

    pub(super) fn put_back(&self, session: Session, per_session: u64) {
        if session.connections < per_session {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).push(session);
        }
    }
}
