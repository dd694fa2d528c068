//! Sends a client elsewhere, with its path and query.

use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::answered::Answered;
use crate::http::{Response, StatusCode};
use crate::service::http::client::Client;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;

/// `base` is the start of the new URL, or `None` for the same host over HTTPS.
pub async fn serve<C: Client>(exchange: &mut Exchange<'_, C>, base: Option<&str>) -> Result<Answered, RequestError> {
    let request = &exchange.request;
    let target = utf8_percent_encode(if request.target == "*" { "/" } else { &request.target }, CONTROLS);
    let (mut response, text) = Response::plain(StatusCode::PERMANENT_REDIRECT);
    match base {
        Some(base) => response.fields.push_display("Location", format_args!("{base}{target}")),
        None => response.fields.push_display("Location", format_args!("https://{}{target}", request.host())),
    }
    exchange.reply(response, &text).await?;
    Ok(Answered::completed())
}
