//! The requests that are under way on one connection.

use std::cell::{Ref, RefCell};
use std::sync::Arc;

use crate::upstream::endpoint::Endpoint;

/// Only requests that can take long are listed: those to a backend, and downloads from the disk.
#[derive(Default)]
pub struct ActiveRequests(RefCell<Vec<Option<ActiveRequest>>>);

pub struct ActiveRequest {
    pub route: Arc<str>,
    pub backend: Option<Arc<Endpoint>>,
}

/// Keeps a request in its connection's list until it is dropped.
pub struct ListedRequest<'a> {
    requests: &'a ActiveRequests,
    slot: usize,
}

impl ActiveRequests {
    pub fn add(&self, route: &Arc<str>) -> ListedRequest<'_> {
        let mut slots = self.0.borrow_mut();
        let slot = slots.iter().position(Option::is_none).unwrap_or_else(|| {
            // An HTTP/1.x connection keeps this list while it is idle, and never needs a second slot.
            if slots.is_empty() {
                slots.reserve_exact(1);
            }
            slots.push(None);
            slots.len() - 1
        });
        slots[slot] = Some(ActiveRequest { route: route.clone(), backend: None });
        ListedRequest { requests: self, slot }
    }

    pub fn slots(&self) -> Ref<'_, Vec<Option<ActiveRequest>>> {
        self.0.borrow()
    }
}

impl ListedRequest<'_> {
    pub fn set_backend(&self, endpoint: &Arc<Endpoint>) {
        if let Some(request) = &mut self.requests.0.borrow_mut()[self.slot] {
            request.backend = Some(endpoint.clone());
        }
    }
}

impl Drop for ListedRequest<'_> {
    fn drop(&mut self) {
        self.requests.0.borrow_mut()[self.slot] = None;
    }
}
