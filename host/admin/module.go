// Package admin is the local API between a running process and the commands. It
// is JSON over HTTP, on a Unix socket that only the process's user can open.
package admin

import (
	"log/slog"
	"net/http"
	"os"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

// Module serves every Route in the graph. Placed early in an application, it
// opens the socket at once, so that a command can tell a slow start from no
// server. The routes follow when all other modules have started, because fx
// runs an application's own Invoke after those of its modules.
var Module = fx.Options(
	fx.Module("admin", fx.Provide(NewServer), fx.Invoke(listen)),
	fx.Invoke(mount),
)

// Route is one endpoint. Pattern is a path, or any pattern of http.ServeMux.
type Route struct {
	Pattern string
	Handler http.Handler
	// Early routes are served during start-up too, so they must need no OnStart to have run.
	Early bool
}

// Out adds a Route to the socket.
type Out struct {
	fx.Out
	Route Route `group:"admin"`
}

// Outs adds several.
type Outs struct {
	fx.Out
	Routes []Route `group:"admin,flatten"`
}

// Socket returns where a process in the role listens.
func Socket(dir datadir.Dir, role config.Role) string {
	if role == config.RoleAgent {
		return dir.Path("agent", "admin.sock")
	}
	return dir.AdminSocket()
}

// Find returns the socket of the process that used the directory last, or the server's if none is there.
func Find(dir datadir.Dir) string {
	server, agent := Socket(dir, config.RoleServer), Socket(dir, config.RoleAgent)
	if ofAgent, err := os.Stat(agent); err == nil {
		if ofServer, err := os.Stat(server); err != nil || ofAgent.ModTime().After(ofServer.ModTime()) {
			return agent
		}
	}
	return server
}

// listen does not wait for a start hook, since a joining server waits for its peer in a constructor.
func listen(lc fx.Lifecycle, server *Server, cfg *config.Config, dir datadir.Dir, log *slog.Logger) error {
	lc.Append(fx.StopHook(server.Close))
	return server.Listen(Socket(dir, cfg.Role), log)
}

type mountParams struct {
	fx.In
	Lifecycle fx.Lifecycle
	Server    *Server
	Routes    []Route `group:"admin"`
}

func mount(p mountParams) {
	p.Server.mountEarly(p.Routes)
	p.Lifecycle.Append(fx.StartStopHook(func() { p.Server.Mount(p.Routes) }, p.Server.Close))
}
