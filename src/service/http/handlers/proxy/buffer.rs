//! Takes a request's whole body before a backend is chosen, so that a slow client holds none of its workers.

use super::gather::{self, GatheredBody};
use crate::http::{BodyLength, StatusCode};
use crate::runtime::deadline::Interrupt;
use crate::runtime::ring;
use crate::service::http::client::Client;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::service::http::filters::Spool;
use crate::telemetry::outcome::{Outcome, Reason};

/// Afterwards the request has its length, and its client gives the body again. `start` is what has been read of it.
///
/// Only chunks can carry trailers, so this drops any.
pub async fn take_whole<'a, C: Client>(
    exchange: &mut Exchange<'a, C>,
    start: Option<GatheredBody<'a>>,
) -> Result<(), RequestError> {
    let connection = exchange.connection;
    let limit = connection.settings.limits.buffered_uploads;
    if matches!(exchange.request.length, BodyLength::Known(length) if length > limit / 2) {
        return Err(Outcome::because(Reason::BodyTooLarge, "it is over half of limits.buffered_uploads").into());
    }
    let memory = connection.shard.gather_budget.charge(exchange.client_address.ip());
    let mut spool = Spool::new(&connection.shard.process.disk, memory);
    let mut fits = start.is_none_or(|start| spool.push(&start.content));
    let mut is_whole = false;
    gather::send_continue(&mut exchange.request, &mut exchange.client)?;
    loop {
        exchange.deadline.set(exchange.timeouts.response);
        if !fits || is_whole {
            let late = || Outcome::because(Reason::UploadSpace, "the disk did not answer within timeouts.response");
            let deadline = exchange.deadline;
            deadline.race(write(exchange, &mut spool, fits)).await.map_err(|it| interrupted(it, late().into()))??;
        }
        if is_whole {
            break;
        }
        let read = gather::read_part(&mut exchange.client, |content| fits = spool.push(content));
        let late = RequestError::new(Reason::RequestTimeout, StatusCode::REQUEST_TIMEOUT);
        is_whole = exchange.deadline.race(read).await.map_err(|it| interrupted(it, late))??.is_some();
        // Yield, so that a fast client cannot monopolise the shard.
        ring::yield_turn().await;
    }
    gather::declare_length(&mut exchange.request, spool.length());
    exchange.client.read_body_from(spool);
    Ok(())
}

fn interrupted(interrupt: Interrupt, late: RequestError) -> RequestError {
    if interrupt == Interrupt::Stopped { Reason::Shutdown.into() } else { late }
}

async fn write<'a, C>(exchange: &Exchange<'a, C>, spool: &mut Spool<'a>, fits: bool) -> Result<(), RequestError> {
    let (admission, limits) = (&exchange.connection.shard.process.admission, &exchange.connection.settings.limits);
    if !fits && !spool.has_file() {
        let permit = admission.descriptor_permit(limits);
        let permit = permit.ok_or_else(|| RequestError::new(Reason::Descriptors, StatusCode::SERVICE_UNAVAILABLE))?;
        let space = admission.upload_space.charge(exchange.client_address.ip());
        spool.open_file(space, (permit, exchange.charge_descriptor()?)).await?;
    }
    Ok(spool.write(limits.buffered_uploads).await?)
}
