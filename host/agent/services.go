package agent

import (
	"context"
	"net"

	"github.com/postern-project/postern/host/tunnel"
)

// A Service is a part of this process that servers reach through the tunnel.
type Service interface {
	// Dial returns an error that wraps tunnel.ErrRefused if the service is not offered.
	Dial(context.Context) (net.Conn, error)
}

// Offer has dials for name go to service. The name must have no port, so that the API server cannot ask for it.
func (l *Link) Offer(name string, service Service) { l.services.Store(name, service) }

func (l *Link) dial(ctx context.Context, target tunnel.Target) (net.Conn, error) {
	if service, offered := l.services.Load(target.Address); offered {
		return service.(Service).Dial(ctx)
	}
	return l.authorizer.Dial(ctx, target)
}
