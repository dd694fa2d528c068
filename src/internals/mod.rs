//! For benches and fuzz targets only, and outside every compatibility promise.

pub mod fuzz;
pub mod hot_paths;

use std::sync::Arc;

use crate::config::Sessions;
use crate::tls::tickets::{KeySet, Rotator};

fn ticket_keys() -> Arc<KeySet> {
    Arc::new(Rotator::default().keys(&Sessions::default(), 0))
}
