package datastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"google.golang.org/grpc/status"

	"github.com/postern-project/postern/host/health"
)

// Report says whether the datastore serves, and how each member and alarm stands.
func (s *Store) Report(ctx context.Context) []health.Item {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	quorum := health.Item{Name: "quorum", Detail: "serving", Healthy: true, Gates: true}
	err := read(ctx, s.client)
	m, _ := s.started()
	switch {
	case err != nil && m == nil:
		quorum.Healthy, quorum.Detail = false, "the etcd at datastore-endpoint does not serve: "+status.Convert(err).Message()
	case errors.Is(rpctypes.Error(err), rpctypes.ErrCorrupt):
		quorum.Healthy, quorum.Detail = false, "etcd refuses requests while its corruption alarm is raised"
	case err != nil:
		quorum.Healthy, quorum.Detail = false, "no quorum; "+m.quorumAdvice()
	}
	items := []health.Item{quorum}
	if m == nil {
		return items
	}
	for _, member := range *m.lastProbe.Load() {
		detail := fmt.Sprintf("%s, %s of %s", member.Role, humanize.IBytes(uint64(member.DBSize)), humanize.IBytes(uint64(max(m.quota(), 0))))
		items = append(items, health.Item{Name: cmp.Or(member.Name, member.PeerURL), Detail: cmp.Or(member.Problem, detail), Healthy: member.Healthy})
	}
	for _, alarm := range m.instance.Load().Server.Alarms() {
		items = append(items, health.Item{Name: "alarm " + alarm.Alarm.String(), Detail: m.alarmAdvice(alarm)})
	}
	return items
}

func (m *member) alarmAdvice(alarm *pb.AlarmMember) string {
	who := "a member"
	if member := m.instance.Load().Server.Cluster().Member(types.ID(alarm.MemberID)); member != nil {
		who = member.Name
	}
	if alarm.Alarm == pb.AlarmType_NOSPACE {
		return who + " is at its size limit, so writes are refused; if this lasts, raise etcd-arg quota-backend-bytes on each server"
	}
	return "the data of " + who + " differs from the others'; remove it with postern member remove and rejoin it, or restore a snapshot"
}

var (
	membersMetric = prometheus.NewDesc("postern_etcd_members", "Members of the embedded etcd, by how this server finds them.", []string{"state"}, nil)
	leaderMetric  = prometheus.NewDesc("postern_etcd_has_leader", "1 if this server's etcd member knows a leader.", nil, nil)
	sizeMetric    = prometheus.NewDesc("postern_etcd_database_bytes", "Size of this member's database.", nil, nil)
	quotaMetric   = prometheus.NewDesc("postern_etcd_quota_bytes", "Size at which this member refuses writes.", nil, nil)
	alarmsMetric  = prometheus.NewDesc("postern_etcd_alarms", "Alarms that are raised in the embedded etcd.", nil, nil)
)

// Describe implements prometheus.Collector.
func (s *Store) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{membersMetric, leaderMetric, sizeMetric, quotaMetric, alarmsMetric} {
		out <- desc
	}
}

// Collect implements prometheus.Collector. It reads the latest probe, so that it never waits for etcd.
func (s *Store) Collect(out chan<- prometheus.Metric) {
	m, err := s.started()
	if err != nil {
		return
	}
	gauge := func(desc *prometheus.Desc, value int64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	states, leaders := map[string]int64{"healthy": 0, "unhealthy": 0, "learner": 0}, int64(0)
	for _, member := range *m.lastProbe.Load() {
		state := "unhealthy"
		if member.Role == RoleLearner {
			state = "learner"
		} else if member.Healthy {
			state = "healthy"
		}
		if states[state]++; member.Role == RoleLeader {
			leaders = 1
		}
		if member.Self {
			gauge(sizeMetric, member.DBSize)
		}
	}
	for state, count := range states {
		gauge(membersMetric, count, state)
	}
	gauge(leaderMetric, leaders)
	gauge(quotaMetric, m.quota())
	gauge(alarmsMetric, int64(len(m.instance.Load().Server.Alarms())))
}
