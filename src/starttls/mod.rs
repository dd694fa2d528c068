//! The exchange in the clear by which a client asks for TLS, without I/O. No byte of it is kept for the backend.

mod mail;
mod postgres;
mod step;
#[cfg(test)]
mod tests;

pub use mail::{Greeting, read_greeting};
pub use postgres::ALPN as POSTGRES_ALPN;
pub use step::Step;

use self::step::Answer;
use crate::config::Starttls;
use crate::tls::hello::HANDSHAKE_RECORD;

const MAX_COMMANDS: u8 = 16;

pub struct Exchange<'a> {
    protocol: Starttls,
    /// SMTP's replies name the server.
    host: &'a str,
    commands: u8,
}

impl<'a> Exchange<'a> {
    /// Writes the greeting, if the protocol has one.
    pub fn start(protocol: Starttls, host: &'a str, out: &mut Vec<u8>) -> Self {
        out.extend(mail::greeting(protocol, host).bytes());
        Self { protocol, host, commands: 0 }
    }

    /// Takes each whole command from `input`, and writes its answer.
    pub fn advance(&mut self, input: &mut Vec<u8>, out: &mut Vec<u8>) -> Step {
        loop {
            if self.commands == 0 && input.first() == Some(&HANDSHAKE_RECORD) {
                return match self.protocol {
                    Starttls::Postgres => Step::StartTls,
                    _ => Step::Refuse("it began with TLS, which needs a listener without starttls"),
                };
            }
            let answer = match self.protocol {
                Starttls::Postgres => postgres::answer(input),
                mail => mail::answer(mail, self.host, input),
            };
            let Some(Answer { taken, reply, step }) = answer else { return Step::Continue };
            input.drain(..taken);
            // Whoever is on the path could have added these bytes (RFC 3207, section 6).
            if step == Step::StartTls && !input.is_empty() {
                return Step::Refuse("it sent more after asking for TLS");
            }
            out.extend(reply);
            self.commands += 1;
            match step {
                Step::Continue if self.commands < MAX_COMMANDS => {}
                Step::Continue => return Step::Refuse("it sent many commands, and did not ask for TLS"),
                last => return last,
            }
        }
    }
}
