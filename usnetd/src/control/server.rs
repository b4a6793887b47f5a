//! What each request on the control socket does.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use usnet_control::{
    CaptureCounts, Channel, ChannelKind, Code, Filter, Refusal, Reply, Request, VERSION, Versioned,
};
use usnet_packet::Capabilities;

use super::capture::MAX_CAPTURES;
use super::channels::Wanted;
use super::server::Server;

impl Server {
    pub(super) fn answer(
        &mut self,
        token: u64,
        message: Value,
        socket: Option<BorrowedFd<'_>>,
    ) -> Result<(Reply, Vec<OwnedFd>), Refusal> {
        if message.get("version").and_then(Value::as_u64) != Some(VERSION.into()) {
            return Err(Refusal::new(
                Code::Version,
                format_args!("this usnetd speaks \"version\": {VERSION}"),
            ));
        }
        let request = Versioned::<Request>::deserialize(message)
            .map_err(|error| Refusal::new(Code::Invalid, error))?;
        let user = self.clients[&token].user;
        let reply = match request.body {
            Request::Interfaces => self.interfaces(),
            Request::Watch => {
                self.clients
                    .entry(token)
                    .and_modify(|client| client.watches = true);
                self.interfaces()
            }
            Request::Attach {
                interface,
                pairs,
                offloads,
                channels,
            } => {
                let interface = self.interface_named(&interface)?;
                let kinds = if channels.is_empty() {
                    &[ChannelKind::Ring][..]
                } else {
                    &channels[..channels.len().min(4)]
                };
                let (channel, descriptors) = self.attach(
                    token,
                    interface,
                    &Wanted {
                        kinds,
                        pairs,
                        offloads,
                    },
                )?;
                let interface = &self.switched[&interface].interface;
                let capabilities = match channel {
                    Channel::Ring(_) => Capabilities::offloading(interface.mtu),
                    _ => Capabilities::plain(interface.mtu),
                };
                return Ok((
                    Reply::Attached {
                        capabilities,
                        channel,
                        kernel: self.policy.settings.kernel,
                    },
                    descriptors,
                ));
            }
            Request::Claim { claim, shared } => self
                .claim(token, claim, shared, socket)
                .map(|()| Reply::Done)?,
            Request::Release(claim) => self.release(token, claim).map(|()| Reply::Done)?,
            Request::Status => Reply::Status(self.status()),
            Request::Ports { interface, after } => self.ports(&interface, after, user)?,
            Request::Endpoints { after } => self.endpoints(after),
            Request::Flows { from } => self.flows(from, user),
            Request::Explain(question) => self.explain(question, user)?,
            Request::Capture(filter) => {
                self.capture(token, filter, socket).map(|()| Reply::Done)?
            }
            Request::EndCapture => Reply::Captured(self.end_capture(token)?),
            _ => return Err(Refusal::new(Code::Invalid, "unknown request")),
        };
        Ok((reply, Vec::new()))
    }

    fn capture(
        &mut self,
        token: u64,
        filter: Filter,
        outlet: Option<BorrowedFd<'_>>,
    ) -> Result<(), Refusal> {
        let client = &self.clients[&token];
        if client.user != 0 {
            return Err(Refusal::new(
                Code::Denied,
                "only root may capture; use sudo",
            ));
        }
        let Some(outlet) = outlet.filter(|_| !client.captures) else {
            let why = "a connection has one capture, whose socket must come along";
            return Err(Refusal::new(Code::Invalid, why));
        };
        if self.clients.values().filter(|other| other.captures).count() >= MAX_CAPTURES {
            let why = format_args!("at most {MAX_CAPTURES} captures at once");
            return Err(Refusal::new(Code::Limit, why));
        }
        for name in &filter.interfaces {
            self.interface_named(name)?;
        }
        self.begin_capture(token, filter, outlet.try_clone_to_owned()?);
        (self.clients.entry(token)).and_modify(|client| client.captures = true);
        Ok(())
    }

    pub(super) fn begin_capture(&self, token: u64, filter: Filter, outlet: OwnedFd) {
        let outlet = Arc::new(outlet);
        self.workers
            .all(move |plane, _| plane.captures().begin(token, filter, outlet));
    }

    pub(super) fn end_capture(&mut self, token: u64) -> Result<CaptureCounts, Refusal> {
        let client = self.clients.get_mut(&token);
        if !client.is_some_and(|client| std::mem::take(&mut client.captures)) {
            return Err(Refusal::new(
                Code::NotFound,
                "this connection has no capture",
            ));
        }
        let ended = self
            .workers
            .each(move |plane, _| plane.captures().end(token));
        let (counts, outlets): (Vec<_>, Vec<_>) = ended.into_iter().flatten().unzip();
        usnet_sys::close_with_timeout(outlets);
        Ok(counts.into_iter().sum())
    }
}
