"""What a server with a TCP port shows the network: its certificate, and where the pool's servers are."""

import asyncio
import ssl
from typing import TYPE_CHECKING

from rota._home.addresses import split_address
from rota._server import tls, whereabouts
from rota._store.changes import Changes

if TYPE_CHECKING:
    from rota._server.pool import Pool


class Port:
    def __init__(self, pool: "Pool") -> None:
        self._pool, store = pool, pool.ledger.store
        self._renewing = asyncio.Lock()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if (authority := store.setting(tls.SETTING)) is None:
            store.commit(Changes(settings={tls.SETTING: (authority := tls.new_authority(None))}))
        self._present(authority)

    def _present(self, authority: str) -> None:
        self._authority, self.ca = authority, tls.certificate_of(authority)
        self.expires_at = tls.expiry_of(self.ca)
        hosts = [split_address(each)[0] for each in self._pool.me.addresses]
        tls.present(self.context, self._pool.home, authority, hosts)
        self.announce()

    def announce(self) -> None:
        election = self._pool.ledger.election
        self.whereabouts = whereabouts.of(self._pool.me, election.servers if election else {}, self.ca)
        self._pool.links.announce(self.whereabouts)

    async def renew(self) -> None:
        ledger = self._pool.ledger
        async with self._renewing:
            ledger.change()
            ledger.changes.settings[tls.SETTING] = authority = tls.new_authority(self._authority)
            await ledger.durable()
            self._present(authority)
