//! What the access log says of a request beyond its first line. It is taken before any step can change the request.

use serde::{Deserialize, Serialize};

use crate::http::Request;

const MAX_LENGTH: usize = 512;

#[derive(Clone, Serialize, Deserialize)]
pub struct RequestDetails {
    /// This has 128 random bits, in hexadecimal.
    pub id: String,
    pub user: Option<String>,
    pub user_agent: Option<String>,
    pub referrer: Option<String>,
}

impl RequestDetails {
    pub fn of(request: &Request) -> Box<Self> {
        let mut id = [0; 16];
        rand::fill(&mut id);
        let field = |name| request.fields.named(name).next().map(clipped);
        let id = format!("{:032x}", u128::from_ne_bytes(id));
        Box::new(Self { id, user: None, user_agent: field("user-agent"), referrer: field("referer") })
    }

    pub fn set_user(&mut self, name: &[u8]) {
        self.user = Some(clipped(name));
    }
}

fn clipped(value: &[u8]) -> String {
    String::from_utf8_lossy(&value[..value.len().min(MAX_LENGTH)]).into_owned()
}
