//! Clients' claims, and the flows that some may start without one: the supervisor rules on the port,
//! and then the switch.

use std::os::fd::BorrowedFd;

use usnet_control::{Claim, Code, Protocol, Refusal};

use super::clients::Endpoint;
use super::server::Server;
use crate::ipc::{BindRequest, PrivilegedRequest};
use crate::switch::{ClaimError, EndpointId, Link};

impl Server {
    fn vet(
        &mut self,
        token: u64,
        claim: Claim,
        twin: Option<BorrowedFd<'_>>,
    ) -> Result<(), Refusal> {
        let client = &self.clients[&token];
        let application = BindRequest {
            claim,
            user: client.user,
            process: client.process,
            may_own: self.rights(client).may_own(claim.address),
        };
        self.ask(
            PrivilegedRequest::AuthoriseBind(application),
            twin.as_slice(),
        )
        .map(drop)
    }

    pub(super) fn claim(
        &mut self,
        token: u64,
        claim: Claim,
        shared: bool,
        twin: Option<BorrowedFd<'_>>,
    ) -> Result<(), Refusal> {
        let Endpoint { interface, id, .. } = self.endpoint_of(token)?;
        let is_known = self
            .workers
            .one(0, move |plane, _| plane.switch().has_port(id, &claim));
        if twin.is_some() || !is_known {
            self.vet(token, claim, twin)?;
        }
        while let Err(denied) = self.enter_claim(id, claim, shared) {
            let rival = match denied {
                ClaimError::Refused(refusal) => return Err(refusal),
                ClaimError::Conflict(rival) => rival,
            };
            // A service that was killed and started again can get here before its death does.
            match self.client_of(rival) {
                Some((dead, client)) if client.tie.is_cut() => self.dismiss(dead),
                _ => {
                    let why = format_args!("{claim} is held by {rival}");
                    return Err(Refusal::new(Code::InUse, why));
                }
            }
        }
        if claim.joins_group() {
            self.follow_groups(interface)
                .inspect_err(|_| drop(self.release(token, claim)))?;
        }
        Ok(())
    }

    fn enter_claim(&self, id: EndpointId, claim: Claim, shared: bool) -> Result<(), ClaimError> {
        if self.workers.count() == 1 {
            return self
                .workers
                .all(move |plane, _| plane.switch().claim(id, claim, shared));
        }
        let rivals = self
            .workers
            .each(move |plane, _| plane.switch().conflicting_flow_owner(id, &claim));
        match rivals.into_iter().flatten().next() {
            Some(rival) => Err(ClaimError::Conflict(rival)),
            None => self
                .workers
                .all(move |plane, _| plane.switch().insert_claim(id, claim, shared)),
        }
    }

    pub(super) fn release(&mut self, token: u64, claim: Claim) -> Result<(), Refusal> {
        let Endpoint { interface, id, .. } = self.endpoint_of(token)?;
        self.drain(id);
        let released = self
            .workers
            .all(move |plane, _| plane.switch().release(id, &claim));
        if claim.joins_group() {
            self.mend_groups(interface);
        }
        let why = format_args!("this endpoint does not hold {claim}");
        released
            .then_some(())
            .ok_or_else(|| Refusal::new(Code::NotFound, why))
    }

    /// Rules on one new flow of each endpoint that waits for that. Returns whether there were any.
    pub(super) fn settle_questions(&mut self) -> bool {
        let questions = self.workers.each(|plane, _| plane.questions()).concat();
        for &question @ (id, tuple) in &questions {
            let Some((token, Some(Endpoint { interface, .. }))) = self
                .client_of(Link::Endpoint(id))
                .map(|(token, client)| (token, client.endpoint))
            else {
                continue;
            };
            let claim = Claim::port(Protocol(tuple.protocol), tuple.local, tuple.local_port);
            let permitted = self.vet(token, claim, None).is_ok();
            self.workers
                .all(move |plane, now| plane.settle(interface, question, permitted, now));
        }
        !questions.is_empty()
    }
}
