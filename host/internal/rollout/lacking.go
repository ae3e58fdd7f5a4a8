package rollout

import "context"

// Lacking returns those of the named servers that do not report the topic.
func (s *Servers) Lacking(ctx context.Context, topic Topic, names []string) (lacking []string, _ error) {
	if len(names) == 0 {
		return nil, nil
	}
	reports, _, err := s.reports.FetchAll(ctx)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if _, known := reports[name].Value[topic]; !known {
			lacking = append(lacking, name)
		}
	}
	return lacking, nil
}
