//! Changes a request's target as its route asks. The guards have seen the target as the client sent it.

use super::exchange::Exchange;
use super::route::ChosenRoute;
use crate::http::path;

pub fn apply<C>(exchange: &mut Exchange<'_, C>, chosen: &ChosenRoute<'_>) {
    let Some(new_prefix) = &chosen.route.new_prefix else { return };
    let request = &mut exchange.request;
    let prefix = path::split_prefix(request.target.as_bytes(), chosen.segments).0;
    if !prefix.is_empty() {
        exchange.own_fields.push("X-Forwarded-Prefix", prefix);
    }
    let target = path::replace_prefix(request.wire_target(), chosen.segments, new_prefix);
    exchange.original_target = Some(request.set_target(target));
}
