package datastore

import (
	"errors"
	"testing"
	"time"
)

func TestARemovalMustLeaveAQuorum(t *testing.T) {
	// The first member is removed. U is a voter that is up, D one that is down, L a learner.
	for cluster, allowed := range map[string]bool{
		"U": false, "UL": false, "UU": true, "UD": false, "UUU": true, "DUU": true, "UUD": false,
		"UUDL": false, "LU": true, "UUUD": true, "UUUUD": true, "UUUDD": false, "DUUUD": true,
	} {
		var members []Member
		for i, kind := range cluster {
			member := Member{ID: string(rune('0' + i)), Name: string(rune('a' + i)), Role: RoleVoter, following: kind != 'D'}
			if kind == 'L' {
				member.Role = RoleLearner
			}
			members = append(members, member)
		}
		if _, err := chooseRemoval(members, "a"); (err == nil) != allowed || err != nil && !errors.Is(err, ErrQuorum) {
			t.Errorf("%s: %v", cluster, err)
		}
	}
	if _, err := chooseRemoval([]Member{{ID: "1", Role: RoleLearner}}, ""); !errors.Is(err, ErrNoMember) {
		t.Errorf("an empty name matched a member that has none yet: %v", err)
	}
}

func TestOnlyALaterResetSupersedes(t *testing.T) {
	now := time.Now()
	old, reset := Generation{ID: "a", Began: now, Reset: true}, Generation{ID: "b", Began: now.Add(time.Second), Reset: true}
	empty := Generation{ID: "c", Began: now.Add(time.Hour)}
	if !reset.supersedes(old) || old.supersedes(reset) || reset.supersedes(reset) || empty.supersedes(old) || (Generation{}).supersedes(old) {
		t.Fatal("the wrong cluster gives way")
	}
}

func TestASlowLearnerGetsMoreTimeThanASilentOne(t *testing.T) {
	now := time.Now()
	for progress, evicted := range map[learnerProgress]bool{
		{now.Add(-time.Minute), now}:                   false,
		{now.Add(-time.Minute), now.Add(-time.Minute)}: true,
		{now.Add(-time.Hour), now}:                     true,
	} {
		if got := progress.evictionReason(now); (got != "") != evicted {
			t.Errorf("%v: %q", progress, got)
		}
	}
}
