//! Changes a request's target as its route asks. The guards have seen the target as the client sent it.

use super::exchange::Exchange;
use super::route::ChosenRoute;
use crate::http::path;

pub fn apply<C>(exchange: &mut Exchange<'_, C>, chosen: &ChosenRoute<'_>) {
    if chosen.route.strip_path {
        let stripped = path::strip_prefix(&exchange.request.target, chosen.segments);
        exchange.original_target = Some(std::mem::replace(&mut exchange.request.target, stripped));
        exchange.request.raw_target = None;
    }
}
