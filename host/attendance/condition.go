package attendance

import (
	"go.uber.org/fx"

	"github.com/postern-project/postern/host/attendance/internal/condition"
)

// Condition keeps TunnelConnected on every Node. It needs etcd, so it is for managed servers.
var Condition = fx.Module("tunnel-condition", fx.Provide(condition.NewReporter, condition.NewWriter))
