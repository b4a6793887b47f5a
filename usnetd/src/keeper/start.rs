//! Setting the interfaces and the forwarder up.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::fcntl::OFlag;
use usnet_devices::backend::Backend;
use usnet_devices::direct::accept_mac;
use usnet_devices::netmap::{self, Part};
use usnet_devices::os::{Context, while_busy};

use super::Keeper;
use super::choice::{self, Circumstances};
use crate::config::{Choice, Config};
use crate::messages::Order;
use crate::privileges::Account;

/// The number of the first static pipe; those of the next count down, as in the prototype.
const FIRST_STATIC_PIPE: u16 = 4094;

/// Why a start failed.
pub(super) enum Failure {
    /// The forwarder could not use a backend that `auto` chose. `packet` may still work.
    Unusable(io::Error),
    Other(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Other(error)
    }
}

impl Keeper {
    /// `listeners` are those of the static endpoints that have a socket.
    pub(super) fn start(
        &mut self,
        config: &Config,
        choice: Choice,
        account: Account,
        listeners: &[&OwnedFd],
    ) -> Result<(), Failure> {
        let (mut orders, mut news, mut all_packet) = (Vec::new(), Vec::new(), true);
        for (takeover, name) in self.takeovers.iter_mut().zip(&config.interfaces) {
            let kind = takeover.virtual_kind().map(str::to_owned);
            let circumstances = Circumstances {
                has_netmap: netmap::check_available().is_ok(),
                virtual_kind: kind.as_deref(),
                netmap_zero_copy: config.netmap_zero_copy,
                xdp_zero_copy: config.xdp_zero_copy,
            };
            let ((handover, descriptors), why) =
                choice::prepare(choice, circumstances, |backend| takeover.prepare(backend))
                    .context(name)?;
            for &mac in &config.macs {
                self.accepted_macs
                    .push(accept_mac(takeover.indexes()[0], mac).context(name)?);
            }
            all_packet &= handover.backend() == Backend::Packet;
            news.push(format!("{name}: backend {}: {why}", handover.backend()));
            let opened = config
                .allow_kernel
                .iter()
                .filter(|(interface, _)| interface.as_ref().is_none_or(|only| only == name));
            let allow_kernel = opened.map(|(_, rule)| rule.clone()).collect();
            let (kernel, pipes, macs) = (config.kernel, !config.isolate, config.macs.clone());
            orders.push((
                Order::Interface {
                    handover,
                    kernel,
                    pipes,
                    macs,
                    allow_kernel,
                },
                descriptors,
            ));
        }

        let (mut listeners, mut id) = (listeners.iter(), FIRST_STATIC_PIPE);
        for endpoint in &config.statics {
            let (name, rules) = (&endpoint.interface, endpoint.rules.clone());
            let interface = config
                .interfaces
                .iter()
                .take_while(|other| *other != name)
                .count();
            let (pipe, descriptor) = match endpoint.socket.as_ref().and_then(|_| listeners.next()) {
                Some(listener) => (None, listener.try_clone()?),
                None => {
                    let open = || self.takeovers[interface].open_pipe(Part::Slave(id), false);
                    let (pipe, descriptor) =
                        while_busy(open).context(format_args!("{name}: static pipe {id}"))?;
                    news.push(format!("{name}: static pipe netmap:{name}{{{id}"));
                    id -= 1;
                    (Some(pipe), descriptor)
                }
            };
            orders.push((
                Order::Static {
                    interface,
                    rules,
                    pipe,
                },
                vec![descriptor],
            ));
        }
        if let Some(path) = &config.pcap {
            orders.push((
                Order::Capture,
                vec![create_capture(path).context(path.display())?.into()],
            ));
        }

        // Our copies must go, or the NIC would stay netmap's after the forwarder has gone.
        let ordered = orders
            .into_iter()
            .try_for_each(|(order, descriptors)| self.forwarder.socket.send(&order, &descriptors));
        let ordered = ordered
            .and_then(|()| self.follow_addresses())
            .and_then(|()| self.forwarder.socket.tell(&Order::Confine(account)));
        let failure = if choice == Choice::Auto && !all_packet {
            Failure::Unusable
        } else {
            Failure::Other
        };
        self.forwarder.await_start(ordered).map_err(failure)?;
        for takeover in &mut self.takeovers {
            takeover
                .engage()
                .context(format_args!("{}: diverting its traffic", takeover.name()))?;
        }
        news.iter().for_each(|line| tracing::info!("{line}"));
        Ok(())
    }
}

/// It holds other users' traffic, and a link in a shared directory must not lead us elsewhere.
fn create_capture(path: &Path) -> io::Result<File> {
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .custom_flags(OFlag::O_NOFOLLOW.bits())
        .open(path)?;
    if file.metadata()?.is_file() {
        file.set_permissions(PermissionsExt::from_mode(0o600))?;
    }
    Ok(file)
}
