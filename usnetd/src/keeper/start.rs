//! Setting the interfaces and the forwarder up.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::fcntl::OFlag;
use usnet_devices::netmap::Part;
use usnet_devices::os::{Context, while_busy};

use super::Keeper;
use crate::messages::{Order, Start};

/// The number of the first static pipe; those of the next count down, as in the prototype.
const FIRST_STATIC_PIPE: u16 = 4094;

impl Keeper<'_> {
    /// `listeners` are those of the static endpoints that have a socket.
    pub(super) fn start(&mut self, start: &Start, listeners: &[&OwnedFd]) -> io::Result<()> {
        let config = self.config;
        let capture = config.pcap.as_ref();
        let capture = capture.map(|path| create_capture(path).context(path.display()));
        self.order(
            start,
            Vec::from_iter(capture.transpose()?.map(OwnedFd::from)),
        )?;
        self.follow_addresses()?;
        self.take_census(true)?;
        let mut news = Vec::new();
        for (nic, name) in config.interfaces.iter().enumerate() {
            news.push(self.open(nic).context(name)?);
        }

        let (mut listeners, mut id) = (listeners.iter(), FIRST_STATIC_PIPE);
        for endpoint in &config.statics {
            let (name, rules) = (&endpoint.interface, endpoint.rules.clone());
            let others = config.interfaces.iter().take_while(|other| *other != name);
            let nic = others.count();
            let (pipe, descriptor) = match endpoint.socket.as_ref().and_then(|_| listeners.next()) {
                Some(listener) => (None, listener.try_clone()?),
                None => {
                    let takeover = self.takeover(nic)?;
                    let (pipe, descriptor) =
                        while_busy(|| takeover.open_pipe(Part::Slave(id), false))
                            .context(format_args!("{name}: static pipe {id}"))?;
                    news.push(format!("{name}: static pipe netmap:{name}{{{id}"));
                    id -= 1;
                    (Some(pipe), descriptor)
                }
            };
            self.order(&Order::Static { nic, rules, pipe }, vec![descriptor])?;
        }

        for (nic, name) in config.interfaces.iter().enumerate() {
            self.takeover(nic)?
                .engage()
                .context(format_args!("{name}: diverting its traffic"))?;
        }
        // For those that were made while the traffic still went past us.
        self.take_census(true)?;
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
