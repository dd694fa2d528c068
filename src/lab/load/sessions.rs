//! Keeps the TLS sessions that can still be resumed. The pool outlives clients and runs, so that the steps of a ramp do
//! not start with full handshakes.

use std::sync::{Arc, Mutex, PoisonError};

use rustls::ClientConfig;

use super::offer::Resume;

#[derive(Clone, Default)]
pub struct SessionPool(Arc<Mutex<Vec<Session>>>);

pub(super) struct Session {
    pub config: Arc<ClientConfig>,
    /// The count includes the connection for which the session was taken.
    pub connections: u64,
}

impl SessionPool {
    pub(super) fn take(&self, config: &ClientConfig, resume: Resume, alpn: Vec<Vec<u8>>) -> Session {
        let earlier = self.0.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let mut session = earlier.unwrap_or_else(|| {
            let mut config = config.clone();
            config.resumption = resume.empty_store();
            config.alpn_protocols = alpn;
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
