-- A dump of table version 1, with four keys of the caller ann. Only their expiry has been moved.
CREATE TABLE public.anew_once (
    name text NOT NULL,
    record bytea NOT NULL,
    token text NOT NULL,
    owner text,
    expires double precision NOT NULL
);
INSERT INTO public.anew_once VALUES ('store', '\x31', 'f1ab6d0ab3139c58', NULL, 1e+18);
INSERT INTO public.anew_once VALUES ('alive:e5bbd5ba7378fea7', '\x', 'alive:e5bbd5ba7378fea7', 'alive:e5bbd5ba7378fea7', 1799079648.25855);
INSERT INTO public.anew_once VALUES ('d3512e37ecd4d9b85c7eb68cdb866356', '\x3144b22a0f996012c9ad98e6b3aa16f833a55b302c2022222c205b5d2c205b5b2274696c6c222c202233225d5d5d0a08a40d12050070616964ae58dc75', '03e5e3cf7435e1a7', NULL, 11799174683.280825);
INSERT INTO public.anew_once VALUES ('7d4caa052795f5fffa9aa19cb4bc7a43', '\x3144b22a0f996012c9ad98e6b3aa16f833a55b352c20226e6f2063617264222c205b5d2c205b5d5d0a8ce97ce3', '6d081c37e22930f7', NULL, 11799174683.283379);
INSERT INTO public.anew_once VALUES ('9f5165004ab526382d82ca279fd4e68c', '\x3155b22a0f996012c9ad98e6b3aa16f833a55b322c2022696e7465726e616c206572726f72222c205b5d2c205b5b22677270632d7374617475732d64657461696c732d62696e222c20225c625c75303030325c75303031325c7530303065696e7465726e616c206572726f72225d5d5d0a5ffe285a', 'df4650f0d17d859c', NULL, 11799174683.285614);
INSERT INTO public.anew_once VALUES ('815a75c658b2359b3d2e807bf4c9c155', '\x3143b22a0f996012c9ad98e6b3aa16f833a5b22a0f990000000741dacef1c5d259e948148a77', '4aef07d209102689', 'alive:e5bbd5ba7378fea7', 11799174743.287085);
ALTER TABLE ONLY public.anew_once
    ADD CONSTRAINT anew_once_pkey PRIMARY KEY (name);
CREATE INDEX ix_anew_once_expires ON public.anew_once USING btree (expires);
